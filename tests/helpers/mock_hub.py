"""A loopback HTTP server that mocks huggingface.co."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

COMMIT = "c" * 40
_ERROR_RESPONSES = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "old": (404, {"X-Error-Code": "RevisionNotFound"}),
    "expired": (401, {"X-Error-Message": "User Access Token is expired"}),
    "busy": (429, {}),
    "down": (503, {}),
}


@contextmanager
def serve_mock_hub(**repositories):
    """Start the server and yield its mutable settings.

    The repository `owner/NAME` serves the directory `repositories[NAME]`, or the error `_ERROR_RESPONSES[NAME]`.
    Set `dropped_prefix` to drop the connections for some files, `error_status` to fail every request, or
    `is_mirror` to answer a missing file with a bare 404.
    """
    settings = SimpleNamespace(address=None, dropped_prefix=None, error_status=None, is_mirror=False)

    class HubRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            """Respond with a file listing, a file or an error, or drop the connection, according to `settings`."""
            repository_name = self.path.split("/")[2]
            filename = self.path.rpartition("/")[2]
            body = b""
            status, headers = _ERROR_RESPONSES.get(repository_name, (401, {"X-Error-Code": "RepoNotFound"}))
            if settings.dropped_prefix and filename.startswith(settings.dropped_prefix):
                return
            if settings.error_status:
                status, headers = settings.error_status, {}
            elif "/tree/" in self.path:
                status, headers, body = 200, {}, b"[]"
            elif repository_name in repositories:
                status = 404
                headers = {} if settings.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
                path = repositories[repository_name] / filename
                if path.is_file():
                    body = path.read_bytes()
                    status, headers = 200, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            """Suppress the request log."""

    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            settings.address = f"http://127.0.0.1:{server.server_port}"
            yield settings
        finally:
            server.shutdown()
