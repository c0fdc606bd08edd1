"""This package runs the tests on an agent's work, and checks that their verdict holds."""
