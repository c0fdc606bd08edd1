"""This package sets two or more reports side by side, once every pair has passed the gate."""
