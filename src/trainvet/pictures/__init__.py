"""`view`: finding the images in a tree, reading their layout and range, and laying them out."""
