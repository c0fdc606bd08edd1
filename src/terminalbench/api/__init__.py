"""This is the Python API, which `terminalbench` exports and docs/library.md describes."""
