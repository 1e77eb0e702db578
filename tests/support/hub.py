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
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.split("?")[0]
        info = re.fullmatch(r"/api/models/acme/tiny(?:/revision/(\w+))?", path)
        file = re.fullmatch(rf"/acme/tiny/resolve/{COMMIT}/(.+)", path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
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
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
            data = self.server.tamper(name, data)
        self.reply(206 if start else 200, data[start:], headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
