"""The user's own code and configs: import, override, call."""
