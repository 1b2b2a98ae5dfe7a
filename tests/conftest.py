import sys

import pytest


@pytest.fixture(autouse=True)
def _close_figures():
    """pyplot keeps figures open, where a later test that counts them would find them."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
