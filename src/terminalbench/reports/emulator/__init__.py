"""Reports on terminal emulators: version 1 of the reporting protocol."""
