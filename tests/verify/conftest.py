import os
import shutil

import pytest


@pytest.fixture(scope="session")
def bwrap():
    if program := shutil.which("bwrap"):
        return program
    reason = "bwrap is not on PATH. It is in Debian's and conda-forge's bubblewrap."
    return pytest.fail(reason) if os.environ.get("CI_REQUIRE_PROGRAMS") else pytest.skip(reason)
