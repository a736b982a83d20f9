import pytest

from tests.verify.conftest import bwrap  # noqa: F401


@pytest.fixture(autouse=True)
def _sandbox(request):
    request.getfixturevalue("bwrap")
