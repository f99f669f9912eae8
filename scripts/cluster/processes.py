"""Child processes that can be signalled and started again, and the ports that they listen on."""

import os
import pwd
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

HOST = "127.0.0.1"
_given: set[int] = set()


def free_port() -> int:
    """Below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        try:
            # SeaweedFS also listens 10,000 higher.
            with socket.create_server((HOST, port)), socket.create_server((HOST, port + 10_000)):
                if port not in _given:
                    _given.add(port)
                    return port
        except OSError:
            continue


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


class Process:
    """It inherits no environment, so that it finds none of the caller's proxies, credentials or settings."""

    def __init__(self, name: str, work: Path, environment: dict[str, str], user: pwd.struct_passwd | None) -> None:
        self.name, self.work, self.user, self.log = name, work, user, work / f"{name}.log"
        self.environment = {"PATH": os.defpath, "HOME": str(work), **environment}
        self.child: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str | Path]) -> None:
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.work,
                env=self.environment,
                start_new_session=True,
                user=self.user.pw_uid if self.user else None,
                group=self.user.pw_gid if self.user else None,
                extra_groups=[] if self.user else None,
            )

    def run(self, command: Sequence[str | Path]) -> None:
        self.start(command)
        if self.wait(300) != 0:
            raise self.failure("failed")

    def failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"{self.name} {what}; its log ends:\n{self.log.read_text(errors='replace')[-1500:]}")

    def alive(self) -> bool:
        return self.child is not None and self.child.poll() is None

    def until_ready(self, ready: Callable[[], bool]) -> None:
        if not wait_until(lambda: not self.alive() or ready(), 60) or not self.alive():
            raise self.failure("did not start")

    def send(self, number: signal.Signals) -> None:
        if self.child:
            self.child.send_signal(number)

    def wait(self, seconds: float) -> int:
        """Gives the exit code, and kills a process that takes longer."""
        if not self.child:
            return 0
        try:
            return self.child.wait(seconds)
        except subprocess.TimeoutExpired:
            self.child.kill()
            return self.child.wait()

    def stop(self, number: signal.Signals = signal.SIGKILL) -> int:
        self.send(number)
        return self.wait(30)
