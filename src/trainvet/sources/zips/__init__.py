"""The zip container, which several formats use."""
