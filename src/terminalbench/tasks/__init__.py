"""This package reads task files of every format into one `Task`."""
