"""What `scan` keeps of a tensor besides its statistics."""
