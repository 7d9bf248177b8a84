"""Runs the code in the README, the docs and the examples, each page in an empty folder of its own.

A page's Python blocks share their names. Its `pkfilter ...` lines in sh blocks run in their place between them.
"""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("particles", "distributed", "iminuit")


def script_of(page):
    """The page's code as one program, in which a traceback has the page's line numbers."""
    text, lines = page.read_text("utf-8"), []
    for block in re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if block[1] == "python":
            source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            lines.append(f"exec(compile({source!r}, {str(page)!r}, 'exec'))")
            continue
        for line in block[2].replace("\\\n", " ").splitlines():
            if line.startswith("pkfilter "):
                command = f"{shlex.quote(sys.executable)} -m {line}"
                lines.append(f"__import__('subprocess').run({command!r}, shell=True, check=True)")
    return "\n".join(lines)


def run(script, code, folder):
    for package in OPTIONAL:
        if re.search(rf"(import|from) {package}\b", code) and find_spec(package) is None:
            pytest.skip(f"needs {package}")
    settings = os.environ | {"MPLBACKEND": "Agg", "PKFILTER_PROGRESS": "0"}
    done = subprocess.run([sys.executable, script], cwd=folder, env=settings, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path):
    code, folder = script_of(page), tmp_path / "empty"
    folder.mkdir()
    (tmp_path / "page.py").write_text(code, "utf-8")
    run(tmp_path / "page.py", code, folder)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_runs(script, tmp_path):
    run(script, script.read_text("utf-8"), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
