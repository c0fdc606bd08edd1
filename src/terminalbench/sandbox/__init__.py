"""Where a task runs: one small protocol and its back ends."""
