"""The range analysis: what each expression can be, and which line made it so."""
