"""The HTML report stands alone, and users' text stays text in it and in its tables."""

import base64
import csv
import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from html.parser import HTMLParser

import pandas as pd
import pytest

import pkfilter as pk
from pkfilter.report.tables import csv_text

MARKUP = '</title></pre><script>document.title="ran"</script><img src=x onerror=alert(1)> $\\frac{$'
FORMULA = '=HYPERLINK("x")'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def fit():
    m = pk.Model()
    z = m.state(f"z{MARKUP}")
    m.sde(z, drift=m.lognormal(MARKUP, 1, sd=0.3), diffusion=m.parameter(FORMULA, 0.3, lower=0))
    m.observe(f"y{MARKUP}", pk.Normal(z, sd=0.2))
    people = {"ID": [MARKUP, FORMULA, *"abcdef"], MARKUP: 1}
    return pk.fit(m, pk.simulate(m, pk.Design([1, 2, 3, 5], covariates=people), seed=1), seed=1)


@pytest.fixture(scope="module")
def path(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    loaded = pk.load(fit.save(folder / "a.pkfit"))
    return loaded.report(folder / "a.html", title=MARKUP, profiles=[FORMULA], compare={MARKUP: fit})


def test_the_page_needs_no_other_file_and_holds_no_users_markup(fit, path):
    page = Page(path.read_text("utf-8"))
    assert MARKUP in page.text and f"{fit.loglik.value:.2f}" in page.text and "Not available" not in page.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    for _, attributes in page.tags:
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", attributes.get("href", "#")).startswith(("data:", "#"))
    assert "<script>" not in fit._repr_html_()


def test_downloads_hold_the_estimates_and_no_formula(fit, path):
    links = {a["download"]: a["href"] for _, a in Page(path.read_text("utf-8")).tags if "download" in a}
    tables = {name: base64.b64decode(link.split(",")[1]).decode("utf-8-sig") for name, link in links.items()}
    assert pd.read_csv(io.StringIO(tables["estimates.csv"]))["estimate"].tolist() == pytest.approx(fit.params.tolist())
    cells = [cell for text in tables.values() for row in csv.reader(io.StringIO(text)) for cell in row]
    assert f"'{FORMULA}" in cells and not any(cell.startswith("=") for cell in cells)


def test_only_text_that_a_spreadsheet_would_run_is_marked():
    risky, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["-1.5", "-1e-3", "a=b", "a\r=1"]
    frame = pd.DataFrame({"=name": risky + harmless, "number": -2.5})
    header, *rows = csv.reader(io.StringIO(csv_text(frame), newline=""))
    assert header == ["'=name", "number"]
    assert rows == [[f"'{text}", "-2.5"] for text in risky] + [[text, "-2.5"] for text in harmless]


def test_a_fit_that_did_not_converge_says_so_first(fit, tmp_path):
    text = replace(fit, failure="no luck").report(tmp_path / "a.html", diagnostics=False).read_text("utf-8")
    assert text.index("did not converge: no luck") < text.index("Estimates")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_every_plot_and_the_title_as_text(path, tmp_path):
    probe = """<iframe src="%s" onload="const page = this.contentDocument; document.body.textContent = JSON.stringify(
        [page.title, page.scripts.length, [...page.images].map(image => image.naturalWidth)])"></iframe>"""
    (tmp_path / "probe.html").write_text(probe % path.as_uri())
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    title, scripts, widths = json.loads(unescape(shown.split("<body>")[1].split("</body>")[0]))
    assert (title, scripts) == (MARKUP, 0)
    assert len(widths) == 8 and min(widths) > 300


def test_a_fit_with_every_parameter_fixed_can_be_saved_and_reported(fit, tmp_path):
    held = pk.load(pk.fit(fit, fit.data, fixed=fit.params, seed=1).save(tmp_path / "a.pkfit"))
    assert held.report(tmp_path / "a.html", diagnostics=False).read_text("utf-8").count("<td>fixed</td>") == 3
