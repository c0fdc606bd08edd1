"""This package drives a live tmux session inside a sandbox, over one persistent channel."""
