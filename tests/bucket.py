"""A stand-in for Cloud Storage on loopback. It has an object store's operations only: no rename, append or folder."""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.latency)
        with self.server.lock:
            self.server.requests += 1
            status, content, *headers = self.route(self.command, self.path, body)
        if status >= 400:
            content = {"error": {"code": status, "message": content, "errors": []}}
        headers = {
            "Content-Type": "application/json" if isinstance(content, dict) else "application/octet-stream"
        } | dict(*headers)
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def describe(self, name):
        content, generation, digest = self.server.objects[name]
        described = {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "md5Hash": digest,
        }
        return described | {"generation": str(generation), "metageneration": "1", "updated": "2027-01-01T00:00:00.000Z"}

    def put(self, name, content, query):
        current = self.server.objects.get(name, (b"", 0))[1]
        if int(query.get("ifGenerationMatch", current)) != current:
            return 412, "At least one of the pre-conditions you specified did not hold."
        self.server.objects[name] = (
            content,
            next(self.server.generations),
            base64.b64encode(hashlib.md5(content).digest()).decode(),
        )
        return 200, self.describe(name)

    def upload(self, query, body):
        if query["uploadType"] == "media":
            return self.put(query["name"], body, query)
        if query["uploadType"] == "multipart":
            boundary = re.search(r'boundary="?([^";]+)', self.headers["Content-Type"])[1].encode()
            parts = re.split(rb"(?:^|\r?\n)--" + re.escape(boundary), body)[1:3]
            settings, content = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            return self.put(json.loads(settings)["name"], content, query)
        if "upload_id" not in query:
            self.server.uploads.append([query.get("name") or json.loads(body)["name"], b"", query])
            address = f"{self.server.address}/upload/storage/v1/b/bucket/o"
            return 200, {}, {"Location": f"{address}?uploadType=resumable&upload_id={len(self.server.uploads) - 1}"}
        upload = self.server.uploads[int(query["upload_id"])]
        upload[1] += body
        if self.headers["Content-Range"].rpartition("/")[2] == str(len(upload[1])):
            return self.put(*upload)
        return 308, b"", {"Range": f"bytes=0-{len(upload[1]) - 1}"}

    def listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        prefixes = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deeper})
        return 200, {
            "kind": "storage#objects",
            "items": [self.describe(name) for name in names if name not in deeper],
            "prefixes": prefixes,
        }

    def route(self, method, address, body):
        url, objects = urlsplit(address), self.server.objects
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/upload/"):
            return self.upload(query, body)
        if not (found := re.fullmatch(r"(?:/download)?/storage/v1/b/bucket(/o/?)?(.*)", url.path)):
            return 404, "Not Found"
        name = unquote(found[2])
        if not found[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket", "locationType": "region"}
        if not name:
            return self.listing(query)
        if method == "POST":  # a copy, which is how clients imitate a rename
            self.server.copies += 1
            source, _, target = name.partition("/rewriteTo/b/bucket/o/")
            return 200, {"done": True, "resource": self.put(target, objects[source][0], query)[1]}
        if name not in objects:
            return 404, "No such object"
        content, generation, _ = objects[name]
        if method == "DELETE":
            del objects[name]
            return 204, b""
        if query.get("alt") != "media":
            return 200, self.describe(name)
        if query.get("ifGenerationNotMatch") == str(generation):
            return 304, b""
        headers = {"x-goog-generation": generation}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))) or not content:
            return 200, content, headers
        start = int(span[1]) if span[1] else max(0, len(content) - int(span[2]))
        end = min(len(content), int(span[2]) + 1) if span[1] and span[2] else len(content)
        return 206, content[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed
            super().handle_error(*request)


@contextlib.contextmanager
def serve(latency=0.0):
    """Serves gs://bucket. `environment` points every client at it, for its credentials too."""
    with Server(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        vars(server).update(objects={}, uploads=[], generations=itertools.count(1), lock=threading.Lock())
        vars(server).update(latency=latency, requests=0, copies=0, address=f"http://{host}")
        server.environment = dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], server.address)
        server.environment |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host)
        server.environment |= dict.fromkeys(
            ["FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN", "GOOGLE_AUTH_TOKEN_FOR_TESTING"], "anon"
        )
        server.environment |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
