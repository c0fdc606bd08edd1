"""A fork is a new episode in the same state as another, or an error."""
