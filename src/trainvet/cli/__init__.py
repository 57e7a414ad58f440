"""The command line: parse, call, print. A module per command."""
