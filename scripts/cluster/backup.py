"""A backup taken while jobs run, and the service that is restored from it."""

from collections.abc import Iterator

from .likeness import difference
from .nodes import Cluster
from .processes import wait_until
from .web import Client
from .workload import Order

RESTORED = "restored"


class Backup:
    def __init__(self, cluster: Cluster, orders: list[Order]) -> None:
        self.cluster, self.file = cluster, cluster.work / "backup.tar"
        self.ended = [order for order in orders if order.job]
        cluster.add("backup", "none").run("backup", self.file)
        cluster.postgres.execute(f"CREATE DATABASE {RESTORED}", "postgres")
        # It may send no webhooks, so that the receiver hears only of the live service.
        self.node = cluster.add(RESTORED, "all", place=RESTORED)
        self.node.run("restore", self.file)
        self.unfinished = len(self.rows("finished_at IS NULL"))

    def rows(self, condition: str) -> list[dict[str, str]]:
        return self.cluster.postgres.rows(f"SELECT id FROM jobs WHERE {condition}", RESTORED)

    def serves_the_same(self, orders: list[Order]) -> Iterator[str]:
        self.node.start()
        self.node.until_ready()
        clients = {order.project: Client([self.node.port], order.project.client.key) for order in orders}
        for order in self.ended:
            if clients[order.project].call("GET", f"/jobs/{order.ids[0]}") != order.job:
                yield f"{order}: the restored service has another job"
        if not self.ended:
            yield "no job had ended before the backup, so it showed nothing"
        # Only work done anew reads the restored blobs.
        succeeded = [order for order in orders if order.job["status"] == "succeeded"]
        again = {(order.project, order.recipe.name): order for order in succeeded if order.recipe.route != "/sweeps"}
        for order in again.values():
            job = clients[order.project].result(order.recipe.route, order.recipe.body, {"Cache-Control": "no-cache"})
            if unlike := difference(job["result"], order.job["result"]):
                yield f"{order}: the restored service computes another result: {unlike}"
        if not wait_until(lambda: not self.rows("finished_at IS NULL"), 90):
            yield f"the restored service did not end {self.rows('finished_at IS NULL')}"
        self.node.process.stop()
        print(f"backup: {len(self.ended)} ended jobs, {self.unfinished} unfinished, {len(again)} computed anew")
