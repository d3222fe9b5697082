"""What is known of a value, and the state that holds it."""
