"""A stand-in on loopback for the routes of the Hugging Face Hub that `hf://datasets/me/set/data/*` needs."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

INPUTS = "hf://datasets/me/set/data/*.txt"
FILES = {"data/a.txt": b"label=1", "data/b.txt": b"label=2"}


class Routes(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def entries(self):
        found = {"data": {"type": "directory", "path": "data", "size": 0, "oid": "0" * 40}}
        for path, content in self.server.files.items():
            found[path] = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        return found

    def reply(self, content, status=200):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply([entry for path, entry in self.entries().items() if path in form.get("paths", ())])

    def do_GET(self):
        url = urlsplit(self.path)
        route = re.search(r"/(resolve|tree)/main/?(.*)", unquote(url.path))
        if route is None:
            return self.reply({"id": "me/set", "sha": "1" * 40})
        if route[1] == "resolve":
            content = self.server.files[route[2]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                return self.reply(content[int(span[1]) : int(span[2] or len(content)) + 1], 206)
            return self.reply(content)
        takes_all = not route[2] and "recursive=true" in url.query.lower()
        found = [entry for path, entry in self.entries().items() if takes_all or path.rpartition("/")[0] == route[2]]
        return self.reply(found, 200 if found else 404)


@contextlib.contextmanager
def hub(files, folder):
    """Serves `files` as they are at each request. It gives the variables that point a process at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        server.files = files
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        switches = {f"HF_HUB_DISABLE_{name}": "1" for name in ("TELEMETRY", "IMPLICIT_TOKEN", "XET")}
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "hf"), **switches}
        finally:
            server.shutdown()
