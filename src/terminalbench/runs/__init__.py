"""This package plans, schedules, stores and summarises many trials."""
