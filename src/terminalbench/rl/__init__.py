"""Fronts on `Trial` for trainers."""
