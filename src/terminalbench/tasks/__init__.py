"""Task files of every format, read into one `Task`."""
