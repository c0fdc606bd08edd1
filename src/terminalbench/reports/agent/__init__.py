"""Reports on agents follow a schema of their own."""
