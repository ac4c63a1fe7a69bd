"""Every Python block in the docs is a whole program. A text block right after it is its output."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from surface import PACKAGES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PROGRAMS = [
    pytest.param(code, output, id=f"{page.parent.name}/{page.stem}-{number}")
    for page in PAGES
    for number, (code, output) in enumerate(BLOCK.findall(page.read_text("utf-8")), 1)
]


@pytest.mark.parametrize(("code", "output"), PROGRAMS)
def test_the_code_runs_and_prints_what_the_page_says(code, output, tmp_path):
    (tmp_path / "program.py").write_text(code, "utf-8")
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "program.py"],
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == output


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_names_everything_public(package):
    module = importlib.import_module(package)
    reference = (ROOT / "docs" / "reference" / "index.md").read_text("utf-8")
    names = set(module.__all__)
    for name in module.__all__:
        for cls in getattr(getattr(module, name), "__mro__", ()):
            if cls.__module__.startswith(package):
                names.update(member for member in vars(cls) if not member.startswith("_"))
    assert [name for name in sorted(names) if not re.search(rf"\b{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+\.(?:md|py|png))(?:#[\w-]+)?\)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
