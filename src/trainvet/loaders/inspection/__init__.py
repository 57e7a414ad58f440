"""What a dataset's attributes show, without loading a sample."""
