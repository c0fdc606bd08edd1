"""This package serves people who write tasks, with `tbench init`, `shell` and `check`."""
