"""Finding the images in a batch, guessing their layout and value range, and drawing them."""
