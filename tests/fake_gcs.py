"""A loopback server for the subset of Cloud Storage's JSON API that gcsfs and TensorStore use."""

import http.server
import itertools
import json
import re
import threading
import time
import urllib.parse

BUCKET = "bucket"
_TIMESTAMP = "2027-01-01T00:00:00.000Z"


class FakeGcs(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}  # name -> (bytes, generation)
        self.uploads = {}  # resumable upload path -> (name, bytes received)
        self.unhandled_requests = []
        self.forbidden_url_substring = ""  # matching requests get HTTP 403
        self.forbidden_upload_substring = None  # uploads to matching names get HTTP 403
        self.latency_seconds = 0.0
        self.request_count = 0
        self.lock = threading.Lock()
        self.id_counter = itertools.count(1)
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_client_environment(self):
        """Returns variables that point clients at this server and disable credential lookup."""
        url_variables = "STORAGE_EMULATOR_HOST TENSORSTORE_GCS_HTTP_URL"
        return {
            **dict.fromkeys(url_variables.split(), f"http://{self.host}"),
            **dict.fromkeys(["GCE_METADATA_ROOT", "GCE_METADATA_HOST"], self.host),
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
        }

    def put_object(self, name, data):
        self.objects[name] = data, next(self.id_counter)
        return self.get_metadata(name)

    def get_metadata(self, name):
        data, generation = self.objects[name]
        numeric_fields = {
            "size": str(len(data)),
            "generation": str(generation),
            "metageneration": "1",
        }
        time_fields = {"updated": _TIMESTAMP, "timeCreated": _TIMESTAMP}
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            **numeric_fields,
            **time_fields,
        }

    def upload_directory(self, directory, prefix):
        for file in directory.rglob("*"):
            if file.is_file():
                self.put_object(f"{prefix}/{file.relative_to(directory)}", file.read_bytes())

    def download_directory(self, prefix, directory):
        for name, (data, _) in self.objects.items():
            if name.startswith(f"{prefix}/"):
                file = directory / name.removeprefix(f"{prefix}/")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
        return directory

    def handle_error(self, request, address):
        """Suppresses the connection errors that killed clients cause."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            return
        time.sleep(self.server.latency_seconds)
        with self.server.lock:
            self.server.request_count += 1
            status, content, *headers = self.route_request(url.path)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(data)), *headers]:
            self.send_header(name, value)
        if isinstance(content, dict):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_DELETE = do_GET

    def route_request(self, path):
        gcs = self.server
        url = urllib.parse.unquote(self.path)
        if gcs.forbidden_url_substring and gcs.forbidden_url_substring in url:
            return 403, None
        if path.startswith("/resume/"):
            return self.continue_upload(path)
        if not (match := re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)/?(.*)", path)):
            gcs.unhandled_requests.append(self.path)
            return 404, None
        if match[2] != BUCKET:
            return 404, None
        if match[1] == "/upload":
            return self.upload_object()
        if match[3] in ("", "o", "o/"):
            return 200, self.list_objects() if match[3] else {"name": BUCKET}
        _, name, *action = map(urllib.parse.unquote, match[3].split("/"))
        if name not in gcs.objects:
            return 404, None
        if error_response := self.check_precondition(name):
            return error_response
        if action:  # rewriteTo or moveTo
            copy = gcs.put_object(action[-1], gcs.objects[name][0])
            if action[0] == "moveTo":
                del gcs.objects[name]
            return 200, copy if action[0] == "moveTo" else {"done": True, "resource": copy}
        if self.command == "DELETE":
            del gcs.objects[name]
            return 204, b""
        if self.query.get("alt") == "media":
            return self.download_object(name)
        return 200, gcs.get_metadata(name)

    def check_precondition(self, name):
        generation = str(self.server.objects.get(name, (b"", 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, None
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def list_objects(self):
        prefix = self.query.get("prefix", "")
        items = []
        prefixes = set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            directory, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                prefixes.add(f"{prefix}{directory}/")
            else:
                items.append(self.server.get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def download_object(self, name):
        data, generation = self.server.objects[name]
        generation_header = ("x-goog-generation", generation)
        if not (range_match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, generation_header
        first_byte, last_byte = range_match.groups()
        start = int(first_byte) if first_byte else max(len(data) - int(last_byte), 0)
        part = data[start : int(last_byte) + 1 if first_byte and last_byte else None]
        content_range = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return (
            (206, part, generation_header, ("Content-Range", content_range))
            if part
            else (416, None)
        )

    def upload_object(self):
        gcs = self.server
        name = self.query.get("name")
        data = self.body
        if self.query["uploadType"] == "resumable":
            path = f"/resume/{next(gcs.id_counter)}"
            gcs.uploads[path] = json.loads(data)["name"], b""
            return 200, b"", ("Location", f"http://{gcs.host}{path}")
        if self.query["uploadType"] == "multipart":
            boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"')
            parts = data.split(f"\n--{boundary}".encode())
            metadata, data = (part.split(b"\n\n", 1)[1] for part in parts[:2])
            name = json.loads(metadata)["name"]
        if gcs.forbidden_upload_substring and gcs.forbidden_upload_substring in name:
            return 403, None
        return self.check_precondition(name) or (200, gcs.put_object(name, data))

    def continue_upload(self, path):
        name, data = self.server.uploads[path]
        data += self.body
        self.server.uploads[path] = name, data
        if self.headers.get("Content-Range", "").endswith("/*"):
            return 308, b"", ("Range", f"bytes=0-{len(data) - 1}")
        return 200, self.server.put_object(name, data)
