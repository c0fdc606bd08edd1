"""These adapters give a dataset to verifiers: `multi_turn` to 0.3.1, and `v1` to 0.4."""
