"""Reports on terminal emulators follow version 1 of the reporting protocol."""
