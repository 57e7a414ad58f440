"""The ways in which a tensor's values are stored. Each implements `Data.read`."""
