"""The questions that rules ask of the graph of steps."""
