"""A live model with its optimizer and scheduler, and how a checkpoint fits them."""
