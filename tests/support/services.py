"""Outside services that misbehave: as errors, and as a real HTTP server on loopback."""

import threading
import time
from bisect import bisect_left
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio

from actorkit import tool


class HTTPError(Exception):
    def __init__(self, status, text="", **headers):
        super().__init__(text or f"status {status}")
        self.status_code = status
        self.headers = {name.replace("_", "-").title(): str(it) for name, it in headers.items()}


class Script:
    """A tool's body that raises the given errors in turn, and then succeeds. None is a success."""

    def __init__(self, *errors, seconds=0):
        self.errors, self.seconds = list(errors), seconds
        self.times, self._began = [], anyio.current_time()

    async def call(self, *args):
        self.times.append(round(anyio.current_time() - self._began, 3))
        error = self.errors.pop(0) if self.errors else None
        await anyio.sleep(self.seconds)
        if error is not None:
            raise error
        return "ok"

    def tool(self, *guards, **options):
        return tool(guards=guards, **options)(self.call)


def most_in_a_window(times, per):
    times = sorted(times)
    return max(bisect_left(times, time + per) - index for index, time in enumerate(times))


@contextmanager
def http_server(*replies):
    """Gives its URL and its requests. A reply is a status, headers and a body; then come 200s."""
    waiting, requests = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((time.monotonic(), self.path))
            status, headers, body = waiting.pop(0) if waiting else (200, {}, "ok")
            self.send_response(status)
            for name, value in {"Content-Length": len(body.encode()), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
            thread.join()
