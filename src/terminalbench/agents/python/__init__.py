"""Agents that are a user's Python class."""
