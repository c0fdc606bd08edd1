"""Prime's hosted sandboxes: a virtual machine for each trial."""
