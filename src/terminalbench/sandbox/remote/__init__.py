"""A remote sandbox can be reached only by starting commands in it, as on Docker and Prime."""
