"""A stand-in for the Hugging Face hub, on loopback, that serves one folder under any name."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

SILENCE = "silence"


def sha(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def hub_serving(folder, fault=lambda method, path: None):
    """Yields its URL. A change to the folder is a new commit.

    `fault` sees each request first, and may return a status to answer with, or SILENCE.
    """
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            status = fault(self.command, path)
            if status == SILENCE:
                closing.wait()
            if closing.is_set():
                self.send_error(404)
            elif status:
                self.send_error(status)
            else:
                self.answer(path)

        def answer(self, path):
            files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
            commit = sha(b"".join(files.values()))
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
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            closing.set()
            # A call that Playhead gave up on must end here, not retry against the real hub.
            for thread in threading.enumerate():
                if thread.name == "playhead-hub":
                    thread.join()
            server.shutdown()


def use_hub(monkeypatch, url, cache):
    """Points this process and its children at a stand-in, with a cache of their own."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
