"""The figure that every `plot` returns. It is imported only when there is something to plot."""

from __future__ import annotations

from matplotlib import pyplot
from matplotlib.figure import Figure


class ShownOnce(Figure):
    """A notebook shows a cell's result, and then each open figure. This one closes as it is shown."""

    def _repr_html_(self) -> str | None:
        if pyplot.get_backend().endswith("inline"):
            pyplot.close(self)
        return super()._repr_html_()  # type: ignore[misc,no-any-return]
