import pytest

from tests.helpers import program


@pytest.fixture(scope="session")
def bwrap():
    return program("bwrap", "Debian's and conda-forge's bubblewrap")
