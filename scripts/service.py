"""A Forebear server for the length of a script, and calls to it."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

KEY = "benchmark-key"
AUTHORIZATION = f"Authorization: Bearer {KEY}"
ENVIRONMENT = {**os.environ, "FOREBEAR_API_KEY": KEY, "FOREBEAR_LOG": "warn"}
WAIT = {"Prefer": "wait=3600"}


def result_of(job: dict[str, Any]) -> Any:
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"] or job["status"])
    return job["result"]


class Service:
    def __init__(self, binary: Path, data: Path, *roots: Path | str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url, self.registered = f"http://{address}", set[str]()
        command = [str(binary), "serve", "--listen", address, "--data-dir", str(data)]
        self.process = subprocess.Popen([*command, *(f"--model-root={root}" for root in roots)], env=ENVIRONMENT)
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

    def send(self, route: str, body: Any = None, headers: dict[str, str] = WAIT) -> bytes:
        """A POST, or without a body a GET."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1{route}", data, {"Authorization": f"Bearer {KEY}", **headers})
        try:
            with self.opener.open(request) as answer:
                return answer.read()
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def post(self, route: str, body: Any) -> Any:
        return json.loads(self.send(route, body))

    def job(self, route: str, request: Any) -> Any:
        return result_of(self.post(route, request))

    def register(self, name: str) -> None:
        """Makes the folder of that name a reference."""
        if name not in self.registered:
            self.job("/models", {"source": f"file:{name}", "name": name, "reference": True, "depth": "quick"})
            self.registered.add(name)

    def peak_memory(self) -> int:
        """In bytes, since the server started. Postgres is another process, and is not counted."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
