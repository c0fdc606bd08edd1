"""A retry is a run whose attempts go on from a turn of a stored attempt. It is no score."""
