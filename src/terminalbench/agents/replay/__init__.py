"""This replays the turns of a stored attempt, and then hands over to a live model."""
