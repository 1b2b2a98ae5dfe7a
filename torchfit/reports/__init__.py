"""Judge a model: metrics with confidence intervals, where it fails, and whether another one is better."""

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
