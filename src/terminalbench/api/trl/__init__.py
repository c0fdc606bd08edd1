"""This adapter gives TRL's GRPO trainer its rollouts."""
