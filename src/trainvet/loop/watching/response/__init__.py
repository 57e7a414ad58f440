"""What is done about a fault, on one rank or on all together."""
