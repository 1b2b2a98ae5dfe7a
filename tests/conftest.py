import gc
import os
import re
import sys

import pytest

from tests.device import simulated
from torchfit._base.devices import ABILITIES, abilities, accelerator

# No test or page of the manual may reach a tracker's servers.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", choices=["cuda", "mps"], help="run on a simulated accelerator of this kind"
    )
    parser.addoption(
        "--skip-missing", action="store_true", help="skip tests whose packages are not installed"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked as slow")
    parser.addoption("--keras-files", help="a folder of Keras files, each with its predictions in NAME.npz")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    # The tests import libraries of millions of objects, which each garbage collection would walk again.
    gc.freeze()


def pytest_configure(config):
    if like := config.getoption("--simulate"):
        if not simulated.IS_POSSIBLE:
            pytest.exit("This torch is too old to simulate an accelerator.", returncode=0)
        simulated.install(like)


def pytest_runtest_setup(item):
    if simulated.state.like and (marker := item.get_closest_marker("not_simulated")):
        pytest.skip(*marker.args)


def _skipped_if_missing(report, config):
    missing = report.failed and re.search(r"No module named '(?!torchfit|tests)\w+'", str(report.longrepr))
    if missing and config.getoption("--skip-missing"):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, missing[0])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_missing((yield), item.config)


@pytest.fixture
def unproven_paths(monkeypatch):
    """Turns on graphs and data kept on the device, which are off until they have passed on a real GPU."""
    if (device := accelerator()) is not None:
        if not abilities(device).has_graphs:
            pytest.skip("needs the CPU, or a device that has graphs")
        monkeypatch.setitem(ABILITIES, device.type, abilities(device)._replace(is_proven=True))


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
