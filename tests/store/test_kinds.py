"""The table of record kinds in the manual is the registry's."""

from pathlib import Path

from actorkit.store import kinds

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "store.md"


def duration(seconds):
    count, unit = (seconds / 86400, "day") if seconds >= 86400 else (seconds / 3600, "hour")
    return f"{count:g} {unit}{'s' * (count != 1)}"


def row(kind):
    owner = "a path" if kind.owner is None else f"`{kind.owner}`" if kind.owner else "empty"
    if isinstance(kind.kept, str):
        expiry = f"`Retention.{kind.kept}`"
    else:
        expiry = "" if kind.kept is None else duration(kind.kept)
    return f"| `{kind}` | {owner} | {kind.holds} | {expiry} | {kind.erasure.value} |\n"


def test_the_manual_lists_every_kind_of_record():
    table = "| `kind` | `owner` | Holds | Expires after | Deleted by |\n"
    table += "| --- | --- | --- | --- | --- |\n" + "".join(map(row, kinds.REGISTRY))
    assert f"\n\n{table}\n" in PAGE.read_text(), f"{PAGE} needs this table:\n\n{table}"


def test_no_kind_is_registered_twice_for_one_owner():
    pairs = [(kind.owner, str(kind)) for kind in kinds.REGISTRY]
    assert len(pairs) == len(set(pairs))
