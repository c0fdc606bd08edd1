"""Agents that are programs inside the sandbox, and reach the model through the gateway."""
