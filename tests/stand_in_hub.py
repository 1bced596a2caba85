"""A server on loopback that answers as the Hugging Face Hub does, for one repository held in memory."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "1" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.error_code, self.fetched = {}, None, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def refuse(self, code):
        """With the Hub's error code, or with None by not answering at all."""
        self.error_code = code
        if code is None:
            self.close()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if hub.error_code:
            return self.answer(b"{}", 401, {"X-Error-Code": hub.error_code})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in hub.files.items()
            ]
            return self.answer(json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            return self.answer(json.dumps({"id": "someone/name", "sha": COMMIT, "siblings": siblings}).encode())
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.fetched.append(name)
        return self.answer(hub.files[name], 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(hub.files[name])}"'})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
