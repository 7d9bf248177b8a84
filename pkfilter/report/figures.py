"""What every plot shares."""

import math
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED, GREY = "#1f6fb2", "#e08a1e", "#2e9463", "#c23b3b", "#6b7280"


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.8, 3.0), **options: Any
) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes, each about `size` inches."""
    columns = max(min(columns, count), 1)
    rows = max(math.ceil(count / columns), 1)
    shape = (size[0] * columns, size[1] * rows)
    figure, grid = plt.subplots(rows, columns, figsize=shape, squeeze=False, layout="constrained", **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def literal(text: object) -> str:
    """A user's text as matplotlib must be given it, so that it is not read as a formula."""
    return str(text).replace("$", r"\$")
