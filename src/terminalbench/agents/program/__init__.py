"""These agents are programs inside the sandbox, which reach the model through the gateway."""
