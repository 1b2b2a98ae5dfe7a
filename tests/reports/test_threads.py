"""Reports that are made in several threads leave the settings of the process alone."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib

from tests.reports.support import diabetes, passing_on
from torchfit.errors import ignored_warnings


def test_silenced_blocks_may_end_in_any_order():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        first, second = ignored_warnings(), ignored_warnings()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        warnings.warn("inside", stacklevel=1)
        second.__exit__(None, None, None)
        warnings.warn("outside", stacklevel=1)
    assert [str(one.message) for one in heard] == ["outside"]


def test_pages_drawn_at_once_leave_matplotlibs_settings():
    report, start = passing_on("mse").report(*diabetes()), threading.Barrier(3)
    alone, before = report._repr_html_(), dict(matplotlib.rcParams)

    def page(_):
        start.wait(60)
        return report._repr_html_()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(page, range(3))) == [alone] * 3
    assert dict(matplotlib.rcParams) == before
