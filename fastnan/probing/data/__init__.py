"""What the batch shows of its data: its tensors, and the values that each may hold."""
