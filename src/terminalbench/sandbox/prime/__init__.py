"""This back end uses Prime's hosted sandboxes, with a virtual machine for each trial."""
