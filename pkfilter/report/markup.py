"""Pieces of an HTML page. Every function takes plain text and escapes it; the page holds no script."""

import base64
import io
from html import escape
from importlib.resources import files

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from pkfilter.display import number_text
from pkfilter.report.tables import csv_text, has_labels

_ROWS_SHOWN = 100
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def tag(name: str, text: object, style: str = "") -> str:
    return f"<{name}{f' class={style}' * bool(style)}>{escape(str(text))}</{name}>"


def _embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(figure: Figure, description: str) -> str:
    """The figure as an image, after which it is closed."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130)
    plt.close(figure)
    width = round(figure.get_figwidth() * 90)
    return f'<img alt="{escape(description)}" width="{width}" src="{_embedded("image/png", content.getvalue())}">'


def download(frame: pd.DataFrame, name: str) -> str:
    address = _embedded("text/csv", csv_text(frame).encode("utf-8-sig", "backslashreplace"))
    return f'<p><a download="{escape(name)}.csv" href="{address}">Download the table ({len(frame):,} rows)</a></p>'


def table(frame: pd.DataFrame) -> str:
    """The first rows of `frame`, with its index."""
    shown = frame.head(_ROWS_SHOWN)
    with pd.option_context("display.max_colwidth", None):
        grid = shown.to_html(
            float_format=number_text, na_rep="", border=0, index=has_labels(frame), index_names=False, justify="right"
        )
    more = tag("p", f"The first {_ROWS_SHOWN} of {len(frame):,} rows.", "aside") * (len(frame) > _ROWS_SHOWN)
    return f"<div class=wide>{grid}</div>{more}"


def folded(label: str, body: str) -> str:
    return f"<details>{tag('summary', label)}{body}</details>"


def tiles(figures: dict[str, str]) -> str:
    cells = (f"<div>{tag('dt', label)}{tag('dd', value)}</div>" for label, value in figures.items())
    return f"<dl>{''.join(cells)}</dl>"


def document(title: str, header: str, sections: dict[str, str]) -> str:
    """The whole page. `header` and the sections' bodies are markup from the functions above."""
    links = "".join(f'<a href="#part{i}">{escape(name)}</a>' for i, name in enumerate(sections))
    parts = (
        f'<section id="part{i}">{tag("h2", name)}{body}</section>' for i, (name, body) in enumerate(sections.items())
    )
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", title),
        f"<style>{files(__package__).joinpath('page.css').read_text('utf-8')}</style></head><body>",
        f"<header>{tag('h1', title)}{header}</header><nav>{links}</nav><main>",
        *parts,
        "</main></body></html>\n",
    ]
    return "\n".join(lines)
