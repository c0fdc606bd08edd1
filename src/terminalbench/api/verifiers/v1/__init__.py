"""This is the plug-in for `verifiers.v1`, which is all that verifiers 0.4 has."""
