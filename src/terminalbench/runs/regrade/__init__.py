"""This gives stored attempts the verdict of other tests, with no model call."""
