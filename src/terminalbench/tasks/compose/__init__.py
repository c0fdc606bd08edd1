"""These modules read a task's Compose file without running Compose."""
