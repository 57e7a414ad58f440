"""A folder per command: its function, its layout and its options."""
