"""What must hold of the jobs after a soak. Each check prints its figures and yields its breaches."""

from collections import Counter
from collections.abc import Iterator

from .faults import Strike
from .likeness import difference
from .nodes import Cluster
from .processes import wait_until
from .receiver import Receiver
from .workload import Order

RESTART_SECONDS = 30


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def ended_once(cluster: Cluster, orders: list[Order]) -> Iterator[str]:
    rows = cluster.rows(
        "SELECT id, label, crashes, setbacks, repeats, (SELECT count(*) FROM job_events WHERE job_id = id"
        " AND status NOT IN ('queued', 'running')) AS ends FROM jobs WHERE label IS NOT NULL"
    )
    for order in orders:
        own = [row for row in rows if row["label"] == order.key]
        if order.trouble or not order.job.get("done"):
            yield f"{order}: {order.trouble or 'it did not end'}"
        elif len(own) != 1 or set(order.ids) != {own[0]["id"]}:
            yield f"{order}: its key made the jobs {[row['id'] for row in own]}"
        elif own[0]["ends"] != 1 or [name for _, name in order.events].count("done") != 1:
            yield f"{order}: it ended {own[0]['ends']} times, with the events {order.events}"
        elif [number for number, _ in order.events] != list(range(1, len(order.events) + 1)):
            yield f"{order}: events were lost or repeated: {order.events}"
        elif not expected(order, own[0]["crashes"]):
            yield f"{order}: {order.job['status']} after {order.job['attempts']} attempts: {order.job['error']}"
    jobs = [order.job for order in orders if order.job]
    print(f"jobs: {len(orders)}; {tally(Counter(job['kind'] for job in jobs))}")
    print(f"ends: {tally(Counter(job['error']['code'] if job['error'] else job['status'] for job in jobs))}")
    crashes, setbacks, shared = (sum(bool(row[name]) for row in rows) for name in ("crashes", "setbacks", "repeats"))
    print(f"jobs that lost a worker: {crashes}; that were set back: {setbacks}; that shared a result: {shared}")
    clients = {order.project.client for order in orders}
    print(f"requests sent again: {tally(Counter(cause for client in clients for cause in client.retries))}")


def expected(order: Order, crashes: int) -> bool:
    job = order.job
    if job["status"] == "cancelled":
        return order.cancel_after is not None
    if job["status"] == "succeeded":
        return order.recipe.fails_with is None
    if job["error"]["code"] == "worker_crashed":
        return crashes == 3 and job["attempts"] >= 3
    return job["error"]["code"] == order.recipe.fails_with


def same_results(orders: list[Order]) -> Iterator[str]:
    firsts: dict[tuple[str, str], Order] = {}
    compared = 0
    for order in orders:
        if order.project.client.call("GET", f"/jobs/{order.ids[0]}") != order.job:
            yield f"{order}: it changed after its end"
        if order.job["status"] == "succeeded":
            first = firsts.setdefault((order.project.name, order.recipe.name), order)
            compared += first is not order
            if unlike := difference(order.job["result"], first.job["result"]):
                yield f"{order} differs from {first}: {unlike}"
    print(f"results: {len(orders)} read again, {compared} compared with another run")


def told_once(receiver: Receiver, orders: list[Order]) -> Iterator[str]:
    # A delivery whose sender was killed waits for its lease to run out.
    wait_until(lambda: all(order.ids[0] in receiver.heard for order in orders), 90)
    for order in orders:
        heard = receiver.heard.get(order.ids[0], set())
        if [status for _, status in heard] != [order.job["status"]]:
            yield f"{order}: it is {order.job['status']}, and the webhooks were {heard}"
    print(f"webhooks: {sum(map(len, receiver.heard.values()))} delivery ids for {len(receiver.heard)} jobs")


def faults_hit(strikes: list[Strike]) -> Iterator[str]:
    figures = []
    for fault in sorted({strike.fault for strike in strikes}):
        hits = [len(strike.jobs) for strike in strikes if strike.fault == fault]
        figures.append(f"{fault} {len(hits)}/{sum(hits)}")
        if not any(hits):
            yield f"the fault '{fault}' met no running job, so it showed nothing"
    print(f"faults/running jobs hit: {', '.join(figures)}")


def restarted_in_time(cluster: Cluster, strikes: list[Strike]) -> Iterator[str]:
    waits = []
    for strike in (strike for strike in strikes if strike.fault in ("kill", "pause")):
        for job in strike.jobs:
            # It may end instead: by a cancel, by its third crash, or by a commit that was on its way.
            [moved] = cluster.rows(
                f"SELECT extract(epoch FROM min(at)) AS at FROM job_events WHERE job_id = '{job['id']}'"
                f" AND (attempts > {job['attempts']} OR status NOT IN ('queued', 'running'))"
            )
            at = moved["at"] or float("inf")
            # Silence counts only while Postgres is up, and anew after each restart.
            since = max([strike.at, *(up for up in cluster.postgres.restarts if up < at)])
            waits.append((at - since, at - strike.at))
            if at - since > RESTART_SECONDS:
                yield f"{job['label']} ran again only {at - since:.1f} s after the {strike.fault} of its worker"
    if waits:
        longest, whole = map(max, zip(*waits, strict=True))
        print(f"longest wait for another worker: {longest:.1f} s, or {whole:.1f} s counting Postgres restarts")
