"""The places where people keep GGUF files: Ollama's store, and a Hugging Face Hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
from pathlib import Path
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee00" * 5


def ollama_blob(store, content):
    """Stores bytes, a text or a JSON value, and returns its digest."""
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    data = text.encode() if isinstance(text, str) else text
    digest = hashlib.sha256(data).hexdigest()
    (path := Path(store, "blobs", f"sha256-{digest}")).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return f"sha256:{digest}"


def ollama_manifest(store, **layers):
    """Stores the content of each kind of layer, and returns the manifest that lists them."""
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": ollama_blob(store, content)}
        for kind, content in layers.items()
    ]
    return {"schemaVersion": 2, "mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": listed}


def ollama_model(store, place, **layers):
    """Adds a model as `ollama pull` does. `place` is HOST/NAMESPACE/MODEL/TAG. Returns the manifest's path."""
    (path := Path(store, "manifests", place)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(ollama_manifest(store, **layers)))
    return path


@contextlib.contextmanager
def hub(repos):
    """Serves {repo: {file: bytes}}. Yields the address, and a list that gains the name of each file that is fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlparse(self.path).path)
            owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
            files, file = repos.get(f"{owner}/{name}"), "/".join(rest[2:])
            if files is not None and path.startswith("/api/"):
                siblings = [{"rfilename": each} for each in files]
                data = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode()
            elif (data := (files or {}).get(file)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                fetched.extend([file] if file else [])
                self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
