"""A server on loopback that answers as the Hugging Face Hub does, for one repository held in memory."""

import base64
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
        self.exists, self.private, self.commits, self.commit_status = True, False, 0, 200
        self.tokens = {"writer": "write", "reader": "read"}  # Their roles, in the account "someone".
        self.lookups = 0  # How often it was asked for the repository's commit.
        self.cut_short = set()  # The files whose download breaks off in the middle.
        self.large_files = {}  # By their SHA-256, as Git LFS stores them.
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
        # A gated repository lists its files to anyone, and refuses only their contents.
        if hub.error_code and (hub.error_code != "GatedRepo" or "/resolve/" in path):
            return self.answer(b"{}", 401, {"X-Error-Code": hub.error_code})
        if path == "/api/whoami-v2":
            account = {"name": "someone", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": self.role}}}
            return self.answer(json.dumps(account).encode(), 200 if self.role else 401)
        if not hub.exists:
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in hub.files.items()
            ]
            return self.answer(json.dumps(tree).encode())
        if path.startswith("/api/"):
            hub.lookups += 1
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": "someone/name", "sha": COMMIT, "private": hub.private, "siblings": siblings}
            return self.answer(json.dumps(info).encode())
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.fetched.append(name)
        return self.answer(hub.files[name], 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(hub.files[name])}"'})

    do_HEAD = do_GET

    def do_POST(self):
        hub, path, body = self.server, urlparse(self.path).path, self.read_body()
        if self.role != "write":
            return self.answer(b"{}", 403)
        if "/commit/" in path:
            return self.commit([json.loads(line) for line in body.splitlines()])
        request, status, reply = json.loads(body), 200, {}
        if path == "/api/repos/create":
            status, reply = (
                409 if hub.exists else 200,
                {"url": f"{hub.url}/{request['organization']}/{request['name']}"},
            )
            if not hub.exists:
                hub.exists, hub.private = True, request.get("private") or request.get("visibility") == "private"
        elif "/preupload/" in path:
            modes = {True: "lfs", False: "regular"}
            files = [(file["path"], file["path"].endswith((".gguf", ".safetensors"))) for file in request["files"]]
            reply = {
                "files": [{"path": name, "uploadMode": modes[large], "shouldIgnore": False} for name, large in files]
            }
        elif path.endswith("/objects/batch"):
            upload = {"upload": {"href": f"{hub.url}/large"}}
            reply = {"transfer": "basic", "objects": [each | {"actions": upload} for each in request["objects"]]}
        return self.answer(json.dumps(reply).encode(), status)

    def do_PUT(self):
        data = self.read_body()
        self.server.large_files[hashlib.sha256(data).hexdigest()] = data
        self.answer(b"")

    def commit(self, operations):
        hub = self.server
        if hub.commit_status != 200:
            return self.answer(b"{}", hub.commit_status)
        for key, value in ((operation["key"], operation["value"]) for operation in operations):
            if key == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                hub.files[value["path"]] = hub.large_files[value["oid"]]
            elif key == "deletedFile":
                del hub.files[value["path"]]
        hub.commits += 1
        reply = {"commitUrl": f"{hub.url}/someone/name/commit/{COMMIT}", "commitOid": COMMIT}
        return self.answer(json.dumps(reply).encode())

    @property
    def role(self):
        return self.server.tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer "))

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            is_cut = self.path.rpartition("/")[2] in self.server.cut_short
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
