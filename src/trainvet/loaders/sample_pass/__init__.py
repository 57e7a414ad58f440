"""One pass over a dataset, sample by sample, in worker processes."""
