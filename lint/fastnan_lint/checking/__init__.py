"""One file in, findings or new bytes out."""
