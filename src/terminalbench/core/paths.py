"""These functions give paths on this machine: our own folders, and those that a user names."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """Everything here can be fetched or built again. The folder may not exist yet."""
    if chosen := os.environ.get("TBENCH_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("terminalbench", appauthor=False)


def config_dir() -> Path:
    import platformdirs

    return platformdirs.user_config_path("terminalbench", appauthor=False)


def absolute_path(given: str) -> str:
    """This expands `~`, and keeps links as they were named."""
    return os.path.abspath(os.path.expanduser(given))
