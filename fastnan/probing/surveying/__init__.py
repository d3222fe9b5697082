"""What one healthy run shows of the step: its risky operations, its layers and its predictions."""
