"""These modules present a stored run, for the viewer, `tbench show` and the exports."""
