"""The command line. Each command declares its own options in commands/NAME/cli.py."""
