"""A stand-in for the Hugging Face hub, on loopback, that serves one folder under any name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def sha(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def hub_serving(folder):
    """Yields its URL. A change to the folder is a new commit."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
            commit, path = sha(b"".join(files.values())), urlsplit(self.path).path
            if "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(c), "oid": sha(c)}
                    for n, c in files.items()
                ]
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": "team/adapter", "sha": commit}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{sha(body)}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
