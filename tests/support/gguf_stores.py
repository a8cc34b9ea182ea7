"""A hub and an Ollama store that hold GGUF files of our own."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from support.http import local_server

LAYER = "application/vnd.ollama.image."


@contextmanager
def hub(folder, repository="org/name-GGUF"):
    """Serves `folder`. `reads` has the file, start and end of each request for a file's bytes.

    With `cut_at`, a download breaks off there.
    """
    state = SimpleNamespace(reads=[], commit="c" * 40, cut_at=None)

    def files():
        return {str(f.relative_to(folder)): f for f in sorted(folder.rglob("*")) if f.is_file()}

    def digest(file):
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    class Hub(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", sent=None, **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body[:sent])

        def named(self):
            found = re.fullmatch(rf"/{repository}/resolve/[^/]+/(.+)", urlsplit(self.path).path)
            return unquote(found[1]) if found else None

        def do_HEAD(self):
            if not (file := files().get(self.named())):
                return self.reply(404, X_Error_Code="EntryNotFound")
            size, tag = file.stat().st_size, f'"{digest(file)}"'
            return self.reply(200, Content_Length=size, ETag=tag, X_Repo_Commit=state.commit)

        def do_GET(self):
            if self.path.startswith(f"/api/models/{repository}"):
                return self.reply(200, json.dumps(self.listing()).encode())
            if not (file := files().get(self.named())):
                return self.reply(404)
            size, asked = file.stat().st_size, self.headers.get("range")
            start, *last = map(int, re.findall(r"\d+", asked or "0"))
            end = min(last[0] + 1, size) if last else size
            state.reads.append((self.named(), start, end))
            if state.cut_at and start and not last:
                return self.reply(503)
            with file.open("rb") as opened:
                opened.seek(start)
                body = opened.read(end - start)
            if not asked:
                return self.reply(200, body, state.cut_at)
            return self.reply(206, body, Content_Range=f"bytes {start}-{end - 1}/{size}")

        def listing(self):
            sizes = {name: file.stat().st_size for name, file in files().items()}
            if "/tree/" not in self.path:
                siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
                return {"id": repository, "sha": state.commit, "siblings": siblings}
            rows = []
            for name, file in files().items():
                lfs = {"oid": digest(file), "size": sizes[name], "pointerSize": 130}
                rows.append({"type": "file", "path": name, "size": sizes[name], "oid": "0"})
                rows[-1]["lfs"] = lfs
            return rows

    with local_server(Hub) as state.url:
        yield state


def blob(store, data):
    """Stores `data`, and returns its digest."""
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def manifest(store, **layers):
    """A manifest of these layers, such as model=BYTES, which are stored as blobs."""
    listed = [
        {"mediaType": LAYER + kind, "digest": blob(store, data), "size": len(data)}
        for kind, data in layers.items()
    ]
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": {"digest": blob(store, b'{"model_format": "gguf"}')},
        "layers": listed,
    }


def pull(store, path, **layers):
    """Adds a model at HOST/NAMESPACE/MODEL/TAG, and returns the path of its weights."""
    written = manifest(store, **layers)
    file = store / "manifests" / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(written))
    return store / "blobs" / written["layers"][0]["digest"].replace(":", "-")
