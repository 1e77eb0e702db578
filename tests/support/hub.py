"""A small Hub on the loopback interface, for the real huggingface_hub client to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0000"


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files  # of the repository acme/tiny
        self.downloads = []  # (name, first byte)
        self.token = None  # that it demands
        self.tamper = lambda name, data: data
        self.refused = None  # if it is a set, each new request is refused once
        self.refusal = 429, {"Retry-After": "0"}
        self.stopped = threading.Event()
        self.stalls, self.takes_ranges = False, True
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        info = re.fullmatch(r"/api/models/acme/tiny(?:/revision/(\w+))?", path)
        file = re.fullmatch(rf"/acme/tiny/resolve/{COMMIT}/(.+)", path)
        request = self.command, path, self.headers["Range"]
        if hub.stalls:
            hub.stopped.wait()
        elif hub.refused is not None and request not in hub.refused:
            hub.refused.add(request)
            self.reply(hub.refusal[0], headers=hub.refusal[1])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403)
        elif info and info[1] not in (None, "main", "v1", COMMIT):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif info:
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(
                200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif file and file[1] in hub.files:
            self.send_file(file[1])
        else:
            self.reply(404, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_file(self, name):
        data = self.server.files[name]
        asked = self.server.takes_ranges and re.search(r"(\d+)-(\d*)", self.headers["Range"] or "")
        start, last = (
            (int(asked[1]), int(asked[2] or len(data) - 1)) if asked else (0, len(data) - 1)
        )
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
            data = self.server.tamper(name, data)
        self.reply(206 if asked else 200, data[start : last + 1], headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
