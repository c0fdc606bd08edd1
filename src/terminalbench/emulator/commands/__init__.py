"""Each module here is one `tbench` command of the emulator suite."""
