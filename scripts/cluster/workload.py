"""Projects, and the jobs that their users submit and follow."""

import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .nodes import Cluster
from .recipes import Recipe, furnish

# How long one job may take, with every fault that can befall it.
DEADLINE = 300


class Project:
    def __init__(self, cluster: Cluster, name: str, receiver: str) -> None:
        operator = cluster.client(cluster.key)
        operator.call("POST", "/projects", {"name": name})
        key = operator.call("POST", f"/projects/{name}/keys", {"name": "soak", "scopes": ["admin"]})["key"]
        self.name, self.client = name, cluster.client(key)
        self.long, self.recipes = furnish(self.client)
        events = ["job.succeeded", "job.failed", "job.cancelled"]
        self.client.call("POST", "/webhooks", {"url": f"http://{receiver}/", "events": events})


@dataclass
class Order:
    """One job, as its user sees it."""

    key: str
    project: Project
    recipe: Recipe
    delay: float
    fresh: bool
    # Whether it is sent twice, as by a client that lost the first answer.
    twice: bool
    cancel_after: float | None
    ids: list[str] = field(default_factory=list)
    events: list[tuple[int, str]] = field(default_factory=list)
    # As first read after its end.
    job: dict[str, Any] = field(default_factory=dict)
    trouble: str | None = None

    def __str__(self) -> str:
        return f"{self.key} ({self.recipe.name}, {' '.join(set(self.ids))})"

    def start(self) -> threading.Thread:
        thread = threading.Thread(target=self.follow, daemon=True)
        thread.start()
        return thread

    def submit(self) -> None:
        route, body = self.recipe.route, self.recipe.body
        # The label shows a second job even if the key failed to.
        if isinstance(body, bytes):
            route += f"&label={self.key}"
        else:
            body = {**body, "label": self.key}
        headers = {"Idempotency-Key": self.key} | ({"Cache-Control": "no-cache"} if self.fresh else {})
        self.ids.append(self.project.client.call("POST", route, body, headers)["id"])

    def follow(self) -> None:
        client = self.project.client
        try:
            time.sleep(self.delay)
            for _ in range(1 + self.twice):
                self.submit()
            if self.cancel_after is not None:
                time.sleep(self.cancel_after)
                client.call("POST", f"/jobs/{self.ids[0]}/cancel")
            self.events += client.events(self.ids[0], DEADLINE)
            self.job = client.call("GET", f"/jobs/{self.ids[0]}")
        except Exception as error:
            self.trouble = str(error)


def plan(projects: list[Project], jobs: int, batches: int, chance: random.Random) -> list[list[Order]]:
    """A batch for each fault. It opens with a long job for the fault to hit, and the rest arrive around it."""

    def deck() -> Iterator[tuple[Project, Recipe]]:
        """Every recipe comes up before any comes again."""
        count = len(projects[0].recipes)
        while True:
            for index in chance.sample(range(count), count):
                project = chance.choice(projects)
                yield project, project.recipes[index]

    cards, planned = deck(), [list[Order]() for _ in range(batches)]
    for number in range(jobs):
        key, twice = f"job-{number}", chance.random() < 0.2
        if number < batches:
            project = chance.choice(projects)
            order = Order(key, project, project.long, 0, True, twice, None)
        elif number % 12 == 0:
            project = chance.choice(projects)
            order = Order(key, project, project.long, chance.uniform(0, 4), True, twice, chance.uniform(0, 1))
        else:
            project, recipe = next(cards)
            order = Order(key, project, recipe, chance.uniform(0, 4), chance.random() < 0.8, twice, None)
        planned[number % batches].append(order)
    return planned
