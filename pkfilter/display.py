"""How results show themselves in a terminal and in a notebook."""

from html import escape

import pandas as pd


class Tabular:
    """A result with a `table`, a heading above it and remarks below."""

    table: pd.DataFrame

    def heading(self) -> str:
        return type(self).__name__

    def remarks(self) -> list[str]:
        return []

    def shown(self) -> pd.DataFrame:
        """The table to print, where that is not all of `table`."""
        return self.table

    def __repr__(self) -> str:
        return "\n".join(
            [self.heading(), self.shown().to_string(float_format=number_text, max_rows=60), *self.remarks()]
        )

    def _repr_html_(self) -> str:
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self.remarks())
        table = self.shown().to_html(float_format=number_text, max_rows=60, border=0)
        return f"<p><strong>{escape(self.heading())}</strong></p>{table}{remarks}"


def number_text(value: float) -> str:
    return f"{value:.2f}" if 100 <= abs(value) < 1e7 else f"{value:.4g}"
