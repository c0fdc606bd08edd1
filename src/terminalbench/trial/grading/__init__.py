"""From the work that an agent left to a verdict that holds."""
