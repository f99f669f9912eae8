"""A Forebear server for the length of a script, and calls to it."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

KEY = "benchmark-key"


class Service:
    def __init__(self, binary: Path, data: Path, root: Path | str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url, self.registered = f"http://{address}", set[str]()
        command = [str(binary), "serve", "--listen", address, "--data-dir", str(data), "--model-root", str(root)]
        self.process = subprocess.Popen(command, env={**os.environ, "FOREBEAR_API_KEY": KEY, "FOREBEAR_LOG": "warn"})
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self) -> "Service":
        while self.process.poll() is None:
            try:
                self.opener.open(f"{self.url}/readyz").close()
                return self
            except OSError:
                time.sleep(0.1)
        raise RuntimeError("the server did not start")

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    def post(self, route: str, body: Any) -> Any:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {KEY}", "Prefer": "wait=3600"}
        try:
            with self.opener.open(urllib.request.Request(f"{self.url}/v1{route}", data, headers)) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def job(self, route: str, request: Any) -> Any:
        job = self.post(route, request)
        if job["status"] != "succeeded":
            raise RuntimeError(job["error"] or job["status"])
        return job["result"]

    def register(self, name: str) -> None:
        """Makes the folder of that name a reference."""
        if name not in self.registered:
            self.job("/models", {"source": f"file:{name}", "name": name, "reference": True, "depth": "quick"})
            self.registered.add(name)
