"""This replays the turns of a stored attempt, to its end or until a live model takes over."""
