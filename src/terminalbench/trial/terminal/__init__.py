"""A live tmux session inside a sandbox, over one persistent channel."""
