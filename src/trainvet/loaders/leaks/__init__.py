"""What two splits or workers share: equal samples, rows of one dataset, or parts of a series."""
