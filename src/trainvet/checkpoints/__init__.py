"""What a checkpoint's parts mean, and the questions that depend on knowing it."""
