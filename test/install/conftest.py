import subprocess

import pytest
from runtime_support import BUILD


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed tree that has since been moved, to a path with a space."""
    home = tmp_path_factory.mktemp("installed")
    subprocess.check_output(["cmake", "--install", BUILD, "--prefix", home / "first"], timeout=120)
    return (home / "first").rename(home / "moved here")
