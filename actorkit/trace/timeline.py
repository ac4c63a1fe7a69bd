"""A run's spans as a tree."""

from __future__ import annotations

from collections import defaultdict, deque

from .spans import SENDS, Fields


def in_order(spans: list[Fields], *, with_sends: bool = True) -> list[tuple[Fields, int]]:
    """Each after its cause, with its depth.

    A turn stands below the send that it answers; without sends, in place of that. A send that no
    turn has answered always stays.
    """
    spans = sorted(spans, key=beginning)
    known = {span["id"] for span in spans}
    sends: defaultdict[tuple[object, ...], deque[Fields]] = defaultdict(deque)
    for span in spans:
        if span["kind"] in SENDS and "turn" in span:
            sends[span["turn"], span["to"], span["name"]].append(span)
    children: defaultdict[str | None, list[Fields]] = defaultdict(list)
    answered = set()
    for span in spans:
        parent = span.get("parent")
        address = span.get("to", span["path"]), span.get("name", "").lstrip("$")
        if span["kind"] == "turn" and (own := sends.get((parent, *address))):
            send = own.popleft()
            # A send that failed otherwise than its turn says something of its own.
            if with_sends or ("error" in send and "error" not in span):
                parent = send["id"]
            else:
                parent = send["parent"]
                answered.add(send["id"])
        children[parent if parent in known else None].append(span)
    ordered, stack = [], [(span, 0) for span in reversed(children[None])]
    while stack:
        span, depth = stack.pop()
        if span["id"] not in answered:
            ordered.append((span, depth))
        stack += [(child, depth + 1) for child in reversed(children.pop(span["id"], []))]
    return ordered


def beginning(span: Fields) -> tuple[float, int, str]:
    return span["start"], len(span["id"]), span["id"]
