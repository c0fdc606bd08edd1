"""The agents that drive a trial."""
