"""What is usual in a set of files, for `scan` to check each one against."""
