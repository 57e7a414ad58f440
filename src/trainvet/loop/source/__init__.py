"""What the text of the script says about its loops, stages and variables."""
