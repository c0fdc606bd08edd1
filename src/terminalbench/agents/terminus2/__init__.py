"""In Terminus 2, a model types into a terminal and reads the screen."""
