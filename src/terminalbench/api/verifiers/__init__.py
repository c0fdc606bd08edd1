"""This adapter makes a dataset an environment of the verifiers library."""
