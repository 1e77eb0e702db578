"""`finback serve`, as a process of its own on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from support.shell import COMMAND


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=120)

    def call(self, path, body=None, headers=None, method=None):
        """The response, with its `text`, and its `json` if it is that."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        is_json = response.text and "json" in response.getheader("content-type", "")
        response.json = json.loads(response.text) if is_json else None
        connection.close()
        return response

    def begin(self, path, body):
        """Sends a request, and returns the socket without reading from it."""
        data, wire = json.dumps(body).encode(), socket.socket()
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wire.settimeout(120)
        wire.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        wire.sendall(head.encode() + data)
        return wire

    def metric(self, name):
        families = text_string_to_metric_families(self.call("/metrics").text)
        names = (name, f"finback:{name}")
        return sum(s.value for family in families for s in family.samples if s.name in names)

    def openai(self, key="none", **more):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, **more)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def ollama(self):
        import ollama

        return ollama.Client(self.url)


class Server(Client):
    def __init__(self, process):
        self.process, self.log = process, ""
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        super().__init__(int(self.wait_for(r"Listening on \S+:(\d+)")[1]))

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, self.log) or not self.reader.is_alive())
        assert re.search(pattern, self.log), self.log
        return re.search(pattern, self.log)

    def _read(self):
        with suppress(ValueError):  # the pipe may be closed while ranks still hold it
            for line in self.process.stderr:
                self.log += line


def until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serve(model, *flags, env=None, ready=True, cwd=None):
    """`model` may be a list."""
    models = map(str, model if isinstance(model, list) else [model])
    command = [*COMMAND, "serve", *models, "--port", "0", *map(str, flags)]
    environment = os.environ | (env or {})
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, encoding="utf-8", env=environment, cwd=cwd
    ) as process:
        try:
            server = Server(process)
            if ready:
                server.wait_for("Serving ")
            yield server
        finally:
            process.kill()
