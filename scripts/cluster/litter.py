"""What the caches and the bucket hold at the end. Each check prints its figures and yields its breaches."""

from collections.abc import Iterator

from .nodes import CACHE_MIB, LIVE, Cluster
from .processes import wait_until
from .workload import Project

# Caches are tidied every 5 s, released blobs deleted every 10 s, and drafts abandoned after 60 s.
TIDY_SECONDS = 20
DRAFT_SECONDS = 90
# By this object a process knows that it has the database's own storage. It is meant to stay.
MARK = "/forebear-storage"


def caches_bounded(cluster: Cluster) -> Iterator[str]:
    def sizes() -> list[int]:
        return [sum(worker.cached()) for worker in cluster.having("worker")]

    if not wait_until(lambda: max(sizes()) <= CACHE_MIB << 20, TIDY_SECONDS):
        yield f"the workers' caches hold {sizes()} bytes, over the limit of {CACHE_MIB} MiB"
    print(f"caches: {', '.join(str(size >> 10) for size in sizes())} KiB of {CACHE_MIB << 10}")


def unmarked(keys: set[str]) -> set[str]:
    return {key for key in keys if not key.endswith(MARK)}


def nothing_left(cluster: Cluster, projects: list[Project], wait_for_drafts: bool) -> Iterator[str]:
    def objects() -> set[str]:
        return unmarked(cluster.storage.keys(LIVE))

    def blobs() -> set[str]:
        drafts = cluster.rows("SELECT key FROM blobs WHERE delete_at IS NOT NULL AND draft IS NOT NULL")
        excused = set() if wait_for_drafts else {row["key"] for row in drafts}
        rows = {row["key"] for row in cluster.rows("SELECT key FROM blobs")}
        return (objects() | cluster.storage.unfinished(LIVE) | unmarked(rows)) - excused

    def caches() -> list[str]:
        return [node.process.name for node in cluster.having("api") + cluster.having("worker") if node.cached()]

    stored = len(objects())
    if not stored:
        yield "the bucket was empty before the deletion, so it showed nothing"
    for project in projects:
        cluster.client(cluster.key).call("DELETE", f"/projects/{project.name}")
    wait_until(lambda: not blobs() and not caches(), DRAFT_SECONDS if wait_for_drafts else TIDY_SECONDS)
    left, unfinished = blobs(), cluster.storage.unfinished(LIVE)
    for key in sorted(left):
        yield f"after the deletion there is still the {'multipart upload' if key in unfinished else 'blob'} {key}"
    for name in caches():
        yield f"after the deletion {name}'s cache is not empty"
    print(f"deletion: {stored} objects before, {len(objects())} after, {len(unfinished)} unfinished")
