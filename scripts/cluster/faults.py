"""What goes wrong during the soak, and which jobs were under way each time."""

import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .nodes import Cluster, Node
from .processes import wait_until

# A worker is given up after 15 s of silence, and recovery looks every 2 s.
PAUSE = 18


@dataclass
class Strike:
    fault: str
    at: float
    jobs: list[dict[str, Any]]


class Faults:
    def __init__(self, cluster: Cluster, chance: random.Random) -> None:
        self.cluster, self.chance = cluster, chance
        self.strikes: list[Strike] = []
        self.breaches: list[str] = []
        self.paused: dict[Node, Strike] = {}
        self.kinds: dict[str, Callable[[], Strike]] = {
            "kill": self.kill,
            "terminate": self.terminate,
            "pause": self.pause,
            "api": self.kill_api,
            "postgres fast": lambda: self.restart_postgres("fast"),
            "postgres immediate": lambda: self.restart_postgres("immediate"),
            "s3": self.stop_storage,
        }

    def prepare(self, kind: str) -> None:
        time.sleep(self.chance.uniform(0.5, 3))
        # One pause at a time, so that another worker is always there to take over.
        if kind == "pause":
            self.wake_all()
        self.wake()

    def strike(self, kind: str, target: str) -> None:
        """Once the job with that label runs."""
        wait_until(lambda: self.cluster.rows(f"SELECT id FROM jobs WHERE label = '{target}' AND attempts > 0"), 30)
        self.strikes.append(self.kinds[kind]())

    def working(self) -> list[Node]:
        return [worker for worker in self.cluster.having("worker") if worker not in self.paused]

    def under_way(self) -> list[dict[str, Any]]:
        """Not the jobs of a dead or paused worker, which only look so."""
        budgets = [worker.budget_mib << 20 for worker in self.working()]
        return [job for job in self.cluster.running() if job["budget"] in budgets]

    def once_busy(self, fault: str) -> Strike:
        wait_until(self.under_way, 10)
        return Strike(fault, time.time(), self.under_way())

    def freeze(self, fault: str) -> tuple[Node, Strike]:
        """Stops a busy worker first and then reads its jobs, so that none can end in between."""
        # Drawn once, so that timing does not shift the seed's later draws.
        first, deadline = self.chance.randrange(6), time.monotonic() + 10
        while True:
            busy = {job["budget"] >> 20 for job in self.once_busy(fault).jobs}
            workers = [worker for worker in self.working() if worker.budget_mib in busy] or self.working()
            worker, at = workers[first % len(workers)], time.time()
            worker.process.send(signal.SIGSTOP)
            jobs = self.cluster.running(worker)
            if jobs or time.monotonic() > deadline:
                return worker, Strike(fault, at, jobs)
            worker.process.send(signal.SIGCONT)

    def kill(self) -> Strike:
        worker, strike = self.freeze("kill")
        self.replace(worker)
        return strike

    def replace(self, node: Node) -> None:
        if not node.process.alive():
            raise node.process.failure("ended by itself")
        node.process.stop()
        time.sleep(self.chance.uniform(0.5, 2))
        node.start()
        node.until_ready()

    def terminate(self) -> Strike:
        worker, strike = self.freeze("terminate")
        worker.process.send(signal.SIGTERM)
        code = worker.process.stop(signal.SIGCONT)
        if code != 0:
            self.breaches.append(f"{worker.process.name} answered SIGTERM with the exit code {code}")
        if kept := self.unmoved(strike):
            self.breaches.append(f"{worker.process.name} did not hand back {kept}")
        worker.start()
        worker.until_ready()
        return strike

    def unmoved(self, strike: Strike) -> set[tuple[str, int]]:
        """The attempts that it hit and that still count as running."""
        running = self.cluster.rows("SELECT id, attempts FROM jobs WHERE status = 'running'")
        return {(job["id"], job["attempts"]) for job in running} & {(job["id"], job["attempts"]) for job in strike.jobs}

    def pause(self) -> Strike:
        worker, strike = self.freeze("pause")
        self.paused[worker] = strike
        return strike

    def wake(self) -> bool:
        """Only once its jobs have been taken from it, so that it wakes with outcomes that must be dropped."""
        for worker, strike in list(self.paused.items()):
            if time.time() > strike.at + PAUSE and not self.unmoved(strike):
                worker.process.send(signal.SIGCONT)
                del self.paused[worker]
        return not self.paused

    def wake_all(self) -> None:
        if not wait_until(self.wake, 60):
            raise RuntimeError("a paused worker's jobs were not taken from it")

    def kill_api(self) -> Strike:
        strike = self.once_busy("api")
        self.replace(self.chance.choice(self.cluster.having("api")))
        return strike

    def restart_postgres(self, mode: str) -> Strike:
        strike = self.once_busy(f"postgres {mode}")
        self.cluster.postgres.restart(mode, self.chance.uniform(0.5, 3))
        return strike

    def stop_storage(self) -> Strike:
        strike = self.once_busy("s3")
        self.cluster.storage.gateway.stop()
        time.sleep(self.chance.uniform(4, 7))
        self.cluster.storage.start_gateway()
        return strike
