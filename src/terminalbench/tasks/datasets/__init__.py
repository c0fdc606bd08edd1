"""These modules find and fetch the tasks that a user names."""
