"""Other people's models, which are not in the repository."""

import os
from pathlib import Path

import pytest


def shared(name):
    if "CORTEN_TEST_DATA" not in os.environ:
        pytest.skip("CORTEN_TEST_DATA is not set")
    return Path(os.environ["CORTEN_TEST_DATA"], name)
