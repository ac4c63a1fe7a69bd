"""Checks of options. Each raises a `ValueError` that names the option."""

import re
from collections.abc import Collection

_GENERATED_ENDING = re.compile(r"~\d+$")


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {choices}, not {value!r}")


def check_seconds(option: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, int | float) or not (value > 0 or (zero and value == 0)):
        least = "0 or more" if zero else "more than 0"
        raise ValueError(f"{option} must be {least} seconds, not {value!r}")


def check_count(option: str, value: object, *, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{option} must be a whole number of at least {least}, not {value!r}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name or not name.isprintable():
        raise ValueError(f"a name must be printable text without '/', not {name!r}")
    if _GENERATED_ENDING.search(name):
        raise ValueError(f"choose another name than {name!r}: generated names end like that")
