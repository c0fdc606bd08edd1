"""The endpoint through which an agent program reaches the model, without holding its key."""
