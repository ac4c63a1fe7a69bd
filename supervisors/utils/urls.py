"""Masking the credentials in the URLs and connection strings that a text contains.

The time taken is linear in the length of the text. Each pattern either has a bounded length, or
cannot fail once it has begun to read an unbounded run of characters.
"""

import re

MASK = "***"

# One character of a URL. A quote belongs to the URL unless it looks like the end of a string.
_IN_URL = r"""(?:[^\s"':]|:(?!//)|["'](?![\s,:;)}\]>]|$))"""
# The first alternative is a user whose password contains spaces.
_URL = re.compile(rf"""://((?:[\w.%+-]{{0,100}}:(?![\s\d])[^\n@/"]{{1,100}}@)?{_IN_URL}*+)""")
_END_OF_HOST = re.compile(r"[/?#]")
_START_OF_QUERY = re.compile(r"\?[\w.\[\]-]{1,60}=")
_NOT_IN_A_USER = re.compile(r"""[,()\[\]<>|\\"']""")
_PORT = re.compile(r"\d{1,5}(?!\w)")

_PARAMETER = re.compile(
    r"""(?P<name>
        (?: [?&\#] | ;\ ? )
        (?: [\w.-]{0,40}
            (?: pass(?:word|wd|phrase) | secret | signature | credentials?
              | (?:api|access|account|secret|private|subscription)[_-]?key
              | (?<!page)(?<!page_)(?<!next)(?<!next_)token )
          | key | sig | pwd | pass | auth | authorization | jwt )
        =
    )
    (?: \{ (?:[^}\n"]|\}\})*+ \}?
      | (?<=;password=) [^;\n"\\]{1,100} (?=;)
      | (?: [^\s&;"'\\] | '(?![\s,:;)}\]>]|$) | \\[^"n] )++ )""",
    re.IGNORECASE | re.VERBOSE,
)
# libpq's `host=db password=secret`. It begins with "=" because a literal is quick to search for.
_PASSWORD_KEYWORD = re.compile(
    r"""=(?i:(?<=password=)|(?<=passwd=))
    (?: (?P<quote>') (?:[^'\\\n]|\\.)*+ '?
      | (?<!(?i:\(password=)) (?<!(?i:,\ password=)) (?!=) (?: [^\s&;"'\\] | \\[^"n] )++ )""",
    re.VERBOSE,
)
_OTHER_FORMS = (
    # A URL inside a parameter of another URL.
    ("%40", re.compile(r"(%3A%2F%2F)(?:(?!%2F)[\w.~%+-]){1,300}(?=%40)", re.IGNORECASE)),
    # MySQL's `user:password@tcp(host)/database`, as Go programs write it.
    ("@tcp(", re.compile(r"""(:)[^\s"]{1,200}?(?=@tcp\()""")),
    ("jdbc:oracle:", re.compile(r"(jdbc:oracle:\w{1,10}:)[^\s@]{1,200}(?=@)")),
    # Services whose URLs have a token in the path.
    ("hooks.slack.com/", re.compile(r"(hooks\.slack\.com/\w{1,20}/)[\w/]+")),
    ("/api/webhooks/", re.compile(r"(/api/webhooks/\d{1,30}/)[\w-]+")),
    ("api.telegram.org/", re.compile(r"(api\.telegram\.org/bot)[\w:-]+")),
)


def mask_url_credentials(text: str) -> str:
    """Return the text with `***` in place of each credential in a URL or a connection string."""
    if "/" in text or "%" in text or "@" in text:
        if "@" in text:
            text = _URL.sub(_without_user, text)
        for sign, pattern in _OTHER_FORMS:
            if sign in text:
                text = pattern.sub(rf"\1{MASK}", text)
    if "=" in text:
        text = _PARAMETER.sub(rf"\g<name>{MASK}", text)
        text = _PASSWORD_KEYWORD.sub(rf"=\g<quote>{MASK}\g<quote>", text)
    return text


def _without_user(url: re.Match[str]) -> str:
    """The user is masked too, because many services take a token in its place."""
    rest = url[1]
    if "@" not in rest:
        return url[0]
    is_web = url.string.endswith(("http", "https"), 0, url.start())
    end = _end_of_credentials(rest, is_web)
    return url[0] if end <= 0 else f"://{MASK}{rest[end:]}"


def _end_of_credentials(rest: str, is_web: bool) -> int:
    """The index of the "@" before the host, in what follows "://". It is -1 if there is none.

    People do not escape their passwords, so this also allows "@", "/", "?" and "#" in one.
    """
    authority = rest[: _start_of(_END_OF_HOST, rest)]
    user, colon, after_colon = authority.partition(":")
    if _NOT_IN_A_USER.search(user.rpartition("@")[0] or user):
        return -1
    if not colon:
        return authority.rfind("@")
    last_at = rest.rfind("@", 0, _start_of(_START_OF_QUERY, rest))
    if "@" in authority:
        host = authority.rpartition("@")[2]
        is_a_host = "." in host or ":" in host or host == "localhost"
        return authority.rfind("@") if is_a_host else last_at
    has_a_port = bool(user and _PORT.match(after_colon))
    is_a_drive = len(user) == 1 and not after_colon
    if is_a_drive or (has_a_port and is_web):
        return -1
    return last_at if has_a_port else max(last_at, rest.find("@"))


def _start_of(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.search(text)
    return len(text) if match is None else match.start()
