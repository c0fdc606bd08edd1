"""Evaluate AI agents on terminal tasks."""

__version__ = "0.1.0"
