"""A task runs in a sandbox. This package has one small protocol, and its back ends."""
