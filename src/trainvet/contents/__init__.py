"""What is in a file or a live object."""
