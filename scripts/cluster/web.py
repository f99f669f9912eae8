"""Plain HTTP to loopback, and a project's client that tries again as the API's documentation asks."""

import http.client
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from .processes import HOST

LOST = (OSError, http.client.HTTPException)
# Longer than any outage that the soak causes.
PATIENCE = 120


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def exchange(
    port: int, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
) -> Answer:
    with closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
        connection.request(method, path, body, headers or {})
        answer = connection.getresponse()
        return Answer(answer.status, answer.headers, answer.read())


def answers(port: int, path: str, method: str = "GET") -> bool:
    try:
        return exchange(port, method, path).status < 300
    except LOST:
        return False


class Client:
    """Takes the API processes in turn."""

    def __init__(self, ports: list[int], key: str) -> None:
        self.ports, self.key = itertools.cycle(ports), key
        self.authorization = {"Authorization": f"Bearer {key}"}
        self.retries: list[str] = []

    def call(self, method: str, route: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                answer = exchange(next(self.ports), method, f"/v1{route}", data, self.authorization | (headers or {}))
            except LOST:
                self.retries.append("lost")
                time.sleep(0.2)
                continue
            if answer.status < 300:
                return json.loads(answer.body or "null")
            if answer.status not in (429, 503):
                raise RuntimeError(f"{method} {route} was answered {answer.status}: {answer.body.decode()}")
            self.retries.append(str(answer.status))
            time.sleep(float(answer.headers.get("Retry-After", 1)))
        raise RuntimeError(f"{method} {route} got no answer in {PATIENCE} s")

    def result(self, route: str, body: Any, headers: dict[str, str] | None = None) -> Any:
        """A job that must succeed."""
        job = self.call("POST", route, body, {"Prefer": "wait=100", **(headers or {})})
        if job["status"] != "succeeded":
            raise RuntimeError(f"a job at {route} is {job['status']}: {job['error']}")
        return job

    def events(self, job: str, seconds: float) -> Iterator[tuple[int, str]]:
        """Each event's number and name. The stream is resumed until the server says that no more will come."""
        seen, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            connection = http.client.HTTPConnection(HOST, next(self.ports), timeout=PATIENCE)
            with suppress(*LOST), closing(connection):
                headers = self.authorization | {"Last-Event-ID": str(seen)}
                connection.request("GET", f"/v1/jobs/{job}/events", headers=headers)
                stream, fields = connection.getresponse(), dict[str, str]()
                if stream.status == 204:
                    return
                if stream.status not in (200, 429, 503):
                    raise RuntimeError(f"the events were answered {stream.status}: {stream.read().decode()}")
                while time.monotonic() < deadline and (line := stream.readline()):
                    name, _, value = line.decode().partition(":")
                    fields[name] = value.strip()
                    if line == b"\n" and "id" in fields:
                        seen = int(fields.pop("id"))
                        yield seen, fields["event"]
            time.sleep(0.2)
        raise RuntimeError(f"it did not end in {seconds} s")
