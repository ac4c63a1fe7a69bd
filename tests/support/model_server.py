"""A server on loopback that speaks OpenAI's and Anthropic's streaming protocols, well or badly."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Says(NamedTuple):
    """`then` is what replaces the end of the stream: cut, reset, garbage, error, odd or hang."""

    text: str = ""
    calls: tuple = ()
    then: str | None = None
    finish: str | None = None
    thinking: str | None = None


class Refuses(NamedTuple):
    status: int
    message: str = "no"
    headers: tuple = ()


class Embeds(NamedTuple):
    vectors: list


class Seen(NamedTuple):
    time: float
    headers: dict
    body: dict


def _words(text):
    return text.replace(" ", " \0").split("\0") if text else []


def _openai(says):
    def chunk(delta, finish=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    events = [chunk({"role": "assistant"}), *(chunk({"content": it}) for it in _words(says.text))]
    for index, (name, arguments) in enumerate(says.calls):
        head = {"index": index, "id": f"id{index}", "function": {"name": name, "arguments": ""}}
        parts = [{"index": index, "function": {"arguments": it}} for it in _words(arguments)]
        events += [chunk({"tool_calls": [part]}) for part in (head, *parts)]
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 60}
    finish = {"length": "length", "refused": "content_filter", "abort": "abort"}.get(
        says.finish, "stop"
    )
    end = [chunk({}, finish), {"choices": [], "usage": usage}]
    return events, end, chunk({"content": 5})


def _anthropic(says):
    usage = {"input_tokens": 30, "cache_creation_input_tokens": 10, "output_tokens": 1}
    usage["cache_read_input_tokens"] = 60
    events, blocks = [{"type": "message_start", "message": {"usage": usage}}], []
    if says.thinking:
        deltas = [("thinking", "thinking", says.thinking), ("signature", "signature", "signed")]
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if says.text:
        deltas = [("text", "text", word) for word in _words(says.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for index, (name, arguments) in enumerate(says.calls):
        deltas = [("input_json", "partial_json", word) for word in _words(arguments)]
        blocks.append(({"type": "tool_use", "id": f"id{index}", "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        for kind, field, piece in deltas:
            delta = {"type": f"{kind}_delta", field: piece}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    finish = {"length": "max_tokens", "refused": "refusal"}.get(says.finish, "end_turn")
    last = {
        "type": "message_delta",
        "delta": {"stop_reason": finish},
        "usage": {"output_tokens": 7},
    }
    return events, [last, {"type": "message_stop"}], {"type": "content_block_delta", "index": 9}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(Seen(time.monotonic(), headers, body))
        reply = self.server.script(body)
        with suppress(ConnectionError):
            {Refuses: self._refuse, Embeds: self._embed, Says: self._stream}[type(reply)](reply)
        if getattr(reply, "then", None) == "hang":
            self.server.hung_up.set()

    def _refuse(self, reply):
        data = json.dumps({"type": "error", "error": {"message": reply.message}}).encode()
        self._begin(reply.status, ("Content-Length", len(data)), *reply.headers)
        self.wfile.write(data)

    def _embed(self, reply):
        rows = [{"index": index, "embedding": it} for index, it in enumerate(reply.vectors)]
        data = json.dumps({"data": rows[::-1]}).encode()
        self._begin(200, ("Content-Type", "application/json"), ("Content-Length", len(data)))
        self.wfile.write(data)

    def _stream(self, says):
        events, end, odd = (_anthropic if self.path.endswith("/messages") else _openai)(says)
        error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
        endings = {None: end, "garbage": ["{not json", *end], "error": [error], "odd": [odd, *end]}
        self._begin(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
        for event in [*events, *endings.get(says.then, ())]:
            name = "message_delta" if isinstance(event, str) else event.get("type")
            data = event if isinstance(event, str) else json.dumps(event)
            self._chunk((f"event: {name}\n" if name else "") + f"data: {data}\n\n")
        if says.then == "hang":
            self.rfile.read(1)
        if says.then in ("hang", "reset"):
            self.close_connection = True
        else:
            self._chunk("")

    def _begin(self, status, *headers):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()

    def _chunk(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text.encode()), text.encode()))

    def log_message(self, *args):
        pass


@contextmanager
def model_server(*replies):
    """The replies are given in turn, or by one function of the request's body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        waiting = iter(replies)
        server.script = replies[0] if callable(replies[0]) else lambda body: next(waiting)
        server.seen, server.hung_up = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
