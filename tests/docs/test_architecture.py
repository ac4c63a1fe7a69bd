"""The pages for maintainers agree with the source."""

import re
from pathlib import Path

from supervisors import lowlevel

ROOT = Path(__file__).parents[2]
TOPS = (ROOT, ROOT / "actorkit")
PAGE = re.sub(r"(?s)```.*?```", "", (ROOT / "docs" / "architecture.md").read_text("utf-8"))
QUOTED = set(re.findall(r"`([^`]+)`", PAGE))


def source_of(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return "\n".join(path.read_text("utf-8") for path in paths)


def test_every_file_that_the_architecture_names_exists():
    paths = {it for it in QUOTED if re.fullmatch(r"[\w/]+\.py", it)}
    missing = [
        it for it in paths if not ((ROOT / it).exists() or (ROOT / "actorkit" / it).exists())
    ]
    assert len(paths) > 20
    assert missing == []


def test_every_class_and_member_that_the_architecture_names_exists():
    source = source_of("actorkit", "supervisors", "mailboxes")
    defined = set(re.findall(r"(?:class |def |self\.)(\w+)", source))
    defined |= set(re.findall(r"(?m)^ *(\w+)(?: =|:) ", source))
    names = {it for it in QUOTED if re.fullmatch(r"[A-Z][a-z]\w+(\.\w+)?", it)} - {"Task"}
    assert len(names) > 50
    assert [it for it in names if not defined.issuperset(it.split("."))] == []


def test_the_core_does_not_mention_what_plugs_into_it():
    source = source_of("actorkit/core").replace("stored_as", "")  # It fixes a class's name.
    words = r"journal|famil|(?<!re)stor(?:e|age)|cluster|trac(?:e(?!back)|ing)"
    assert re.findall(rf"(?i)\w*(?:{words})\w*", source) == []


def test_the_manual_names_all_of_the_extension_api_of_supervisors():
    manual = (ROOT / "docs" / "reference" / "supervisors.md").read_text("utf-8")
    names = [name for name in vars(lowlevel) if not name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in manual] == []
