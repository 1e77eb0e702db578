import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from finback.cli.main import execute


class Mock(ThreadingHTTPServer):
    """A server that says what a test wants. A route gives a JSON object, bytes to send as they
    are, a list of events, or (status, one of those, headers)."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes = {"/v1/models": lambda _: {"data": [{"id": "mock"}]}}
        self.requests = []

    def bodies(self, path="/v1/completions"):
        return [request.body for request in self.requests if request.path == path]

    def handle_error(self, *_):
        pass  # a client that left


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.requests.append(
            SimpleNamespace(path=self.path, body=body, headers=self.headers)
        )
        reply = self.server.routes.get(self.path, lambda _: (404, b"", {}))(body)
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if isinstance(content, dict):
            content = json.dumps(content).encode()
        for event in [content] if isinstance(content, bytes) else content:
            self.wfile.write(
                event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()
            )

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cli(capsys, home):
    """The command line, in this process."""

    def run(*arguments, status=0):
        capsys.readouterr()
        code = execute([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert code == status, err
        assert "This is a bug" not in err
        return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out))

    return run
