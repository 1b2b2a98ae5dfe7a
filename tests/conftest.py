import sys

import pytest

from tests.device import simulated


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", choices=["cuda", "mps"], help="run on a simulated accelerator of this kind"
    )


def pytest_configure(config):
    if like := config.getoption("--simulate"):
        simulated.install(like)


@pytest.fixture(autouse=True)
def _no_backward_pass_was_refused():
    yield
    refusals, simulated.state.refusals = simulated.state.refusals, []
    assert not refusals


@pytest.fixture(autouse=True)
def _close_figures():
    """pyplot keeps figures open, where a later test that counts them would find them."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
