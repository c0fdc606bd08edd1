"""These helpers know nothing of tasks or runs: errors, paths, files, redaction and asyncio."""
