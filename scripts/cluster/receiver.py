"""Receives webhooks, and notes which deliveries told of each job."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .processes import HOST


class Receiver:
    def __init__(self) -> None:
        # By job, each delivery's id and the status that it told.
        self.heard: dict[str, set[tuple[str, str]]] = {}
        heard = self.heard

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                # A sender that was killed may have sent only the headers.
                if body:
                    job = json.loads(body)["data"]
                    heard.setdefault(job["id"], set()).add((self.headers["webhook-id"], job["status"]))
                    self.send_response(204)
                    self.end_headers()

            def log_message(self, format: str, *args: object) -> None:
                pass

        server = ThreadingHTTPServer((HOST, 0), Handler)
        self.address = f"{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
