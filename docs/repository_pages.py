"""Adds a page to the site for each file of the repository that the manual links to.

A link such as `../examples/crawler.py` works in plain Markdown, but leaves the site's folder.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
LINK = re.compile(r"(?<=\]\()\.\./[\w./-]+(?=[)#])")


def outside_file(page, link):
    """Return the path of the link's target in the repository, if it is a file outside docs/."""
    target = (Path(page).parent / link).resolve()
    is_outside = target.is_file() and not target.is_relative_to(DOCS)
    return target.relative_to(DOCS.parent) if is_outside else None


def on_files(files, config):
    pages = [Path(file.abs_src_path) for file in files.documentation_pages()]
    links = [(page, link) for page in pages for link in LINK.findall(page.read_text("utf-8"))]
    for path in sorted({outside_file(*link) for link in links} - {None}):
        text, language = (DOCS.parent / path).read_text("utf-8"), path.suffix[1:]
        content = f"---\nsearch:\n  exclude: true\n---\n# {path}\n\n````{language}\n{text}````\n"
        files.append(File.generated(config, f"repository/{path.as_posix()}.md", content=content))


def on_page_markdown(markdown, page, config, files):
    def link_to_generated_page(match):
        if (path := outside_file(DOCS / page.file.src_uri, match[0])) is None:
            return match[0]
        return Path(
            os.path.relpath(f"repository/{path}.md", Path(page.file.src_uri).parent)
        ).as_posix()

    return LINK.sub(link_to_generated_page, markdown)
