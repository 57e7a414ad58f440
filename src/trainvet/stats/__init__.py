"""One-pass statistics over tensors, with their checksums verified in the same pass."""
