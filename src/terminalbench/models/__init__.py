"""This package reaches a model's server, for our agents and, through the gateway, for programs."""
