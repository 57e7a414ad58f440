"""Bytes from files, URLs and archives."""
