"""A page on which to read runs."""
