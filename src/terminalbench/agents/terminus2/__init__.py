"""Terminus 2: a model that types into a terminal and reads the screen."""
