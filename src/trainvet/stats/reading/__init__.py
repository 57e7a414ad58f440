"""How `stats.measure` reads tensors: small ones in batches, and the others in tasks."""
