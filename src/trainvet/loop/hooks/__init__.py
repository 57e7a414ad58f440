"""The hooks into torch, which tell listeners what the script does."""
