"""Through the gateway, an agent's program reaches the model without holding its key."""
