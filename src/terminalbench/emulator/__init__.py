"""The benchmark suite for terminal emulators."""
