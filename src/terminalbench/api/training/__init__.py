"""Trainers drive trials as episodes, which a pool starts ahead of time."""
