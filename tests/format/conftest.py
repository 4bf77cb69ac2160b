import shutil
from pathlib import Path

import pytest


@pytest.fixture
def pinned(tmp_path):
    """A copy of the committed cache of format version 1."""
    return Path(shutil.copytree(Path(__file__).parent / "v1" / "cache", tmp_path / "pinned"))
