import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module", autouse=True)
def _build_tools_on_the_path():
    """cmake and ninja may lie in a virtual environment that is not activated."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield
