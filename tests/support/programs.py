"""What a test does when this machine lacks something that it needs."""

import os
import shutil

import pytest


def missing(reason):
    """Skip, except in CI, where everything is installed and a gap is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(program):
    return shutil.which(program) or missing(f"{program} is not installed")
