"""SeaweedFS as S3. Its gateway is a process of its own, so that an outage puts no stored byte at risk."""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from .processes import HOST, Process, free_port
from .web import answers, exchange

BUCKET = "forebear"
# Forebear signs its requests. The soak's own looks at the bucket go unsigned.
IDENTITIES = [
    {"name": "soak", "credentials": [{"accessKey": "soak", "secretKey": "soak"}], "actions": ["Admin"]},
    {"name": "anonymous", "actions": ["Admin"]},
]


class Storage:
    def __init__(self, tools: Path, work: Path) -> None:
        self.weed, self.data = [str(tools / "bin" / "weed"), "-logtostderr"], work / "seaweed"
        self.server, self.gateway = Process("seaweed", work, {}, None), Process("s3", work, {}, None)
        self.port, self.filer, self.master, self.volume = (free_port() for _ in range(4))
        # With all of these set, no client looks for a default host or an instance's credentials.
        self.environment = {
            "AWS_ENDPOINT": f"http://{HOST}:{self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "soak",
            "AWS_SECRET_ACCESS_KEY": "soak",
        }

    def create(self) -> None:
        """SeaweedFS holds the first write back for 15 s, in case more volume servers join."""
        self.data.mkdir(exist_ok=True)
        options = {
            "dir": self.data,
            "ip": HOST,
            "ip.bind": HOST,
            "master.port": self.master,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.port": self.volume,
            "volume.max": 32,
            "volume.minFreeSpace": "1MiB",
            "filer": "true",
            "filer.port": self.filer,
            "filer.localSocket": "filer.sock",
        }
        self.server.start([*self.weed, "server", *(f"-{name}={value}" for name, value in options.items())])
        self.server.until_ready(lambda: answers(self.filer, "/"))
        (self.gateway.work / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
        self.start_gateway()
        self.gateway.until_ready(lambda: answers(self.port, f"/{BUCKET}", "PUT"))

    def start_gateway(self) -> None:
        options = [f"-ip.bind={HOST}", f"-port={self.port}", "-port.iceberg=0", "-localSocket=s3.sock"]
        self.gateway.start([*self.weed, "s3", "-config=s3.json", f"-filer={HOST}:{self.filer}", *options])
        self.gateway.until_ready(lambda: answers(self.port, "/status"))

    def stop(self) -> None:
        self.gateway.stop()
        self.server.stop()
        # No option moves these sockets.
        for port in (self.port, self.filer, self.master, self.volume):
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port + 10_000}.sock"):
                with suppress(OSError):
                    socket.unlink()

    def listing(self, query: str) -> ElementTree.Element:
        answer = exchange(self.port, "GET", f"/{BUCKET}?{query}")
        if answer.status != 200:
            raise RuntimeError(f"the bucket cannot be listed: {answer.body.decode()}")
        return ElementTree.fromstring(answer.body)

    def keys(self, prefix: str) -> set[str]:
        """Without the prefix, as the `blobs` table has them."""
        keys: list[str] = []
        while True:
            after = quote(keys[-1]) if keys else ""
            page = self.listing(f"list-type=2&prefix={prefix}/&start-after={after}")
            keys += [key.text or "" for key in page.findall("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") != "true":
                return {key.removeprefix(f"{prefix}/") for key in keys if not key.endswith("/")}

    def unfinished(self, prefix: str) -> set[str]:
        """The keys of multipart uploads that were neither completed nor aborted. No listing shows their bytes."""
        keys = (key.text or "" for key in self.listing("uploads").findall("{*}Upload/{*}Key"))
        return {key.removeprefix(f"{prefix}/") for key in keys if key.startswith(f"{prefix}/")}
