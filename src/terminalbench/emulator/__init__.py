"""This package benchmarks terminal emulators."""
