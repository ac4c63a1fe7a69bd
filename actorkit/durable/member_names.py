"""How the key of a family's member becomes the last part of its path."""

from urllib.parse import quote, unquote


def member_name(key: str) -> str:
    """Any text may be a key, so what a path cannot hold is percent-encoded."""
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
