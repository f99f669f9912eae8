"""A Postgres server that can be restarted, and queries that see what the API does not show."""

import json
import os
import pwd
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from .processes import HOST, Process, free_port

SHUTDOWNS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


class Postgres:
    def __init__(self, tools: Path, work: Path) -> None:
        self.bin, self.data, self.port = tools / "bin", work / "postgres", free_port()
        # Postgres refuses to run as root.
        self.process = Process("postgres", work, {}, pwd.getpwnam("nobody") if os.geteuid() == 0 else None)
        # When each restart ended.
        self.restarts: list[float] = []

    def create(self) -> None:
        self.data.mkdir(exist_ok=True)
        if user := self.process.user:
            os.chown(self.data, user.pw_uid, user.pw_gid)
        options = ["--username=forebear", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self.process.run([self.bin / "initdb", *options, self.data])
        self.start()

    def start(self) -> None:
        settings = [f"--listen_addresses={HOST}", f"--port={self.port}", "--unix_socket_directories="]
        self.process.start([self.bin / "postgres", "-D", self.data, *settings, "--max_connections=200"])
        self.process.until_ready(lambda: self.psql("SELECT 1", "postgres").returncode == 0)

    def restart(self, mode: str, seconds: float) -> None:
        self.process.stop(SHUTDOWNS[mode])
        time.sleep(seconds)
        self.start()
        self.restarts.append(time.time())

    def stop(self) -> None:
        # SIGKILL would leave its children and its shared memory behind.
        self.process.stop(SHUTDOWNS["immediate"])

    def url(self, database: str) -> str:
        return f"postgres://forebear@{HOST}:{self.port}/{database}"

    def psql(self, sql: str, database: str) -> subprocess.CompletedProcess[str]:
        command = [str(self.bin / "psql"), "-XAt", "-c", sql, self.url(database)]
        return subprocess.run(command, capture_output=True, text=True, env=self.process.environment, timeout=60)

    def execute(self, sql: str, database: str) -> str:
        done = self.psql(sql, database)
        if done.returncode != 0:
            raise RuntimeError(f"{sql}: {done.stderr}")
        return done.stdout

    def rows(self, sql: str, database: str) -> list[dict[str, Any]]:
        return json.loads(self.execute(f"SELECT coalesce(json_agg(found), '[]') FROM ({sql}) found", database))
