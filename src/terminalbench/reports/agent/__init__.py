"""Reports on agents, under a schema of their own."""
