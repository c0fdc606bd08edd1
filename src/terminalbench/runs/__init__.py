"""Planning, scheduling, storing and summarising many trials."""
