"""An audit looks over a run's passes for signs that the answer was found, and not made."""
