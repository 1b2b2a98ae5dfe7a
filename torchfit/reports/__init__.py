"""Judge a model: metrics with confidence intervals, where it fails, and whether another one is better."""

# One pass is reduced to a few numbers for each row. Values and intervals follow for any choice of the rows.
#
#   _report.py, _compare.py  the two entry points
#   _sampling_units.py       which row of the data set each row is, and its group and subgroup
#   _pass_record.py          runs the pass, and hands it to the reducers
#   _means.py, _counts.py, _curves.py, _worst.py  reducers: means, decisions, rankings and the worst rows
#   _resampling.py           the reducer for any other metric, which is scored again on resamples
#   _intervals.py            confidence intervals and paired tests
#   _results.py              what the user gets back
#   _page.py, _plots.py      its tables and its charts

from torchfit.errors import require

require("scipy", "A report")

from torchfit.reports._compare import compare  # noqa: E402
from torchfit.reports._report import report  # noqa: E402
from torchfit.reports._results import (  # noqa: E402
    Calibration,
    Comparison,
    Curve,
    Difference,
    Estimate,
    Report,
    Residuals,
    WorstRow,
)

__all__ = [
    "Calibration",
    "Comparison",
    "Curve",
    "Difference",
    "Estimate",
    "Report",
    "Residuals",
    "WorstRow",
    "compare",
    "report",
]
