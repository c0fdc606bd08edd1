"""Each module here reads one task format into a `Task`."""
