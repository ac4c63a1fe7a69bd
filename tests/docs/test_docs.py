"""Every Python block in the docs is a whole program. A text block right after it is its output."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED_PROGRAMS = ROOT / "tests" / "surface" / "released_programs.md"
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PROGRAMS = [
    pytest.param(code, output, id=f"{page.parent.name}/{page.stem}-{number}")
    for page in [*PAGES, RELEASED_PROGRAMS]
    for number, (code, output) in enumerate(BLOCK.findall(page.read_text("utf-8")), 1)
]


@pytest.mark.slow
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


def test_the_readme_shows_the_real_deadlock_message_and_the_real_report():
    _, deadlock, report = re.findall(r"(?s)```text\n(.*?)```", PAGES[0].read_text("utf-8"))
    example = [sys.executable, ROOT / "examples" / "deadlock.py"]
    assert deadlock in subprocess.check_output(example, encoding="utf-8")
    assert report in [program.values[1] for program in PROGRAMS]


@pytest.mark.parametrize("page", PAGES[:2], ids=lambda page: page.stem)
def test_the_links_of_a_page_outside_the_site_lead_somewhere(page):
    """`make docs` checks the links of all other pages."""
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    assert links
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]
