"""This runs trials on the nodes of a Ray cluster, which need share no disk with this machine."""
