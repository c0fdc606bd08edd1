"""For people who write tasks: a start, a shell in the sandbox, and a check."""
