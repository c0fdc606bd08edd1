"""The viewer is a page on which to read runs."""
