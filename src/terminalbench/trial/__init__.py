"""One attempt at one task, driven by its caller."""
