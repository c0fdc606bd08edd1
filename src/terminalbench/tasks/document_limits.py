"""These limits bound the work of reading a config file, whatever its format."""

MAX_CONFIG_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_VALUES = 50_000
