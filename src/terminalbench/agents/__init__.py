"""These are the agents that drive a trial."""
