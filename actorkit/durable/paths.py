"""Compares actors' paths, and converts between a member's key and the last part of its path."""

from urllib.parse import quote, unquote

from supervisors.lowlevel import current_incarnation


def is_within(path: str, top: str) -> bool:
    """Whether `path` is `top` or lies below it. `anna` is not below `ann`."""
    return f"{path}/".startswith(f"{top}/")


def is_called_from(path: str) -> bool:
    incarnation = current_incarnation.get()
    return incarnation is not None and is_within(incarnation.node.path, path)


def member_name(key: str) -> str:
    """Any text may be a key, so characters that a path cannot hold are percent-encoded."""
    return "".join(
        quote(char, safe="", errors="surrogatepass")
        if char in "%/" or not char.isprintable()
        else char
        for char in key
    )


def member_key(name: str) -> str:
    return unquote(name, errors="surrogatepass")


def is_member_name(name: str) -> bool:
    """Whether some key has this name. A path that was written by hand may be encoded wrongly."""
    try:
        return member_name(member_key(name)) == name
    except UnicodeDecodeError:
        return False
