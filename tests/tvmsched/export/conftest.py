import shutil

import pytest


@pytest.fixture(autouse=True)
def _compiler():
    if not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
