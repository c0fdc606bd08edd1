"""A stored run as a person reads it: for the viewer, `tbench show` and the exports."""
