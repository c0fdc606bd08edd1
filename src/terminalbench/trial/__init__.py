"""A trial is one attempt at one task, driven by its caller."""
