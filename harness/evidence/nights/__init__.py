"""What a night leaves to be read, and why it is red."""
