"""Result folders of other harnesses, as reports. What they do not record is unknown."""
