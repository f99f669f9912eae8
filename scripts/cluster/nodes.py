"""Forebear's processes. They share the database and the bucket, and nothing else."""

import itertools
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from .postgres import Postgres
from .processes import HOST, Process, free_port
from .storage import BUCKET, Storage
from .web import Client, answers

# Less than the soak's models take, so that workers must evict.
CACHE_MIB = 1
# The name of both the database and the bucket's prefix.
LIVE = "live"
_budgets = itertools.count(1024)


class Node:
    def __init__(self, cluster: "Cluster", name: str, role: str, place: str, *options: str) -> None:
        self.role, self.port, self.data, self.budget_mib = role, free_port(), cluster.work / name, 0
        environment = {**cluster.storage.environment, "FOREBEAR_API_KEY": cluster.key}
        self.process = Process(name, cluster.work, environment, None)
        self.command = [
            str(cluster.binary),
            f"--data-dir={self.data}",
            f"--database-url={cluster.postgres.url(place)}",
            f"--storage-url=s3://{BUCKET}/{place}",
            f"--cache-mib={CACHE_MIB}",
            "--device=cpu",
            "--offline",
            *options,
        ]

    def start(self) -> None:
        # A worker's row names no process, so each start is told apart by its memory budget.
        self.budget_mib = next(_budgets)
        listen = "--metrics-listen" if self.role == "worker" else "--listen"
        options = [f"--role={self.role}", f"{listen}={HOST}:{self.port}", f"--memory-budget-mib={self.budget_mib}"]
        self.process.start([*self.command, "serve", *options])

    def until_ready(self) -> None:
        self.process.until_ready(lambda: answers(self.port, "/readyz"))

    def run(self, *arguments: str | Path) -> None:
        self.process.run([*self.command, *arguments])

    def cached(self) -> list[int]:
        """The size of each file in its cache."""
        sizes = []
        for path in (self.data / "cache").rglob("*"):
            with suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sizes


class Cluster:
    def __init__(self, binary: Path, tools: Path, work: Path) -> None:
        self.binary, self.work, self.key = binary, work, secrets.token_hex(16)
        self.postgres, self.storage = Postgres(tools, work), Storage(tools, work)
        self.nodes: list[Node] = []

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for node in self.nodes:
            node.process.stop()
        self.storage.stop()
        self.postgres.stop()

    def create(self) -> None:
        with ThreadPoolExecutor() as pool:
            for started in [pool.submit(self.postgres.create), pool.submit(self.storage.create)]:
                started.result()
        self.postgres.execute(f"CREATE DATABASE {LIVE}", "postgres")

    def add(self, name: str, role: str, *options: str, place: str = LIVE) -> Node:
        self.nodes.append(Node(self, name, role, place, *options))
        return self.nodes[-1]

    def having(self, role: str) -> list[Node]:
        return [node for node in self.nodes if node.role == role]

    def client(self, key: str) -> Client:
        return Client([node.port for node in self.having("api")], key)

    def rows(self, sql: str) -> list[dict[str, Any]]:
        return self.postgres.rows(sql, LIVE)

    def running(self, worker: Node | None = None) -> list[dict[str, Any]]:
        """The jobs under way on one worker, or on any."""
        jobs = self.rows(
            "SELECT j.id, attempts, label, w.status -> 'budget_bytes' AS budget"
            " FROM jobs j JOIN workers w ON w.id = j.worker WHERE j.status = 'running'"
        )
        return [job for job in jobs if worker is None or job["budget"] == worker.budget_mib << 20]
