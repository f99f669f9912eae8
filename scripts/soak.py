"""Runs mixed jobs on two API processes and three workers while things break, and checks that each ends once.

    micromamba create -y -p TOOLS -c conda-forge postgresql=17 seaweedfs
    python3 scripts/soak.py --binary target/release/forebear --tools TOOLS --jobs 40

Everything listens on loopback. As root, Postgres runs as `nobody`, who must be able to read TOOLS.
The seed fixes the jobs and the faults, but not the timing of the processes.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cluster import checks, litter
from cluster.backup import Backup
from cluster.faults import Faults
from cluster.nodes import Cluster
from cluster.processes import wait_until
from cluster.receiver import Receiver
from cluster.workload import Project, plan

# Every fault strikes once in each round. A soak of one round does not wait for abandoned drafts.
JOBS_A_ROUND = 100
MIN_JOBS = 30


def soak(cluster: Cluster, jobs: int, chance: random.Random) -> Iterator[str]:
    """Yields each breach."""
    cluster.create()
    receiver = Receiver()
    nodes = [cluster.add(f"api-{number}", "api", f"--webhook-allow={receiver.address}") for number in range(2)]
    nodes += [cluster.add(f"worker-{number}", "worker") for number in range(3)]
    # All at once, so that they race to migrate the empty database.
    for node in nodes:
        node.start()
    for node in nodes:
        node.until_ready()
    projects = [Project(cluster, name, receiver.address) for name in ("north", "south")]

    faults, rounds = Faults(cluster, chance), max(1, jobs // JOBS_A_ROUND)
    schedule = [kind for _ in range(rounds) for kind in chance.sample(list(faults.kinds), len(faults.kinds))]
    batches = plan(projects, jobs, len(schedule), chance)
    orders, users = [order for batch in batches for order in batch], []
    for step, (kind, batch) in enumerate(zip(schedule, batches, strict=True)):
        faults.prepare(kind)
        users += [order.start() for order in batch]
        faults.strike(kind, batch[0].key)
        if step == len(schedule) // 2:
            wait_until(lambda: any(order.job for order in orders), 30)
            backup = Backup(cluster, orders)
    faults.wake_all()
    for user in users:
        user.join()

    ended = [order for order in orders if order.job]
    yield from faults.breaches
    yield from checks.ended_once(cluster, orders)
    yield from checks.faults_hit(faults.strikes)
    yield from checks.restarted_in_time(cluster, faults.strikes)
    yield from backup.serves_the_same(ended)
    # By now a worker that woke from a pause has had time to do harm.
    yield from checks.same_results(ended)
    yield from checks.told_once(receiver, ended)
    yield from litter.caches_bounded(cluster)
    yield from litter.nothing_left(cluster, projects, wait_for_drafts=rounds > 1)
    yield from (str(node.process.failure("ended by itself")) for node in nodes if not node.process.alive())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--tools", type=Path, required=True, help="its bin/ has postgres, initdb, psql and weed")
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    options = parser.parse_args()
    if options.jobs < MIN_JOBS:
        parser.error(f"it takes {MIN_JOBS} jobs to try every kind and every fault")
    for program in [options.binary, *(options.tools / "bin" / name for name in ("postgres", "initdb", "psql", "weed"))]:
        if not program.is_file():
            parser.error(f"there is no {program}")
    # So that the processes are stopped then too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    work, started, breaches = Path(tempfile.mkdtemp(prefix="forebear-soak-")), time.monotonic(), 0
    # Postgres may be another user, and must reach its folder.
    work.chmod(0o711)
    print(f"seed {options.seed}; the logs are in {work}, which is kept if the soak fails", flush=True)
    with Cluster(options.binary.resolve(), options.tools.resolve(), work) as cluster:
        for breach in soak(cluster, options.jobs, random.Random(options.seed)):
            breaches += 1
            print(f"BREACH: {breach}", flush=True)
    print(f"{breaches} breaches in {time.monotonic() - started:.0f} s")
    if not breaches:
        shutil.rmtree(work)
    return 1 if breaches else 0


if __name__ == "__main__":
    sys.exit(main())
