"""These agents are users' Python classes."""
