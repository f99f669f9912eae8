#!/usr/bin/env python3
"""Check a server against its OpenAPI document, and against other people's clients of the standards it speaks.

    pip install -r scripts/contract-requirements.txt
    scripts/contract.py --binary target/release/forebear

The servers are offline and on loopback, with data folders that are deleted afterwards.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jsonschema_rs
import tomli_w
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook, WebhookVerificationError
from tusclient.client import TusClient

from service import AUTHORIZATION, ENVIRONMENT, KEY, Service, result_of

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
SETS = {
    "probe-sets": ROOT / "assets/probes.json",
    "concept-sets": FIXTURES / "spectral/concepts.csv",
    "corpora": FIXTURES / "spectral/paired.jsonl",
    "treebanks": FIXTURES / "spectral/treebank.conllu",
    "saes": FIXTURES / "spectral/saes/gemma/layer_1/params.npz",
}
RESULTS = {
    "model": "Model",
    "attribution": "Reported_Attribution",
    "discovery": "Reported_Discovery",
    "sweep": "Reported_Sweep",
    "projection": "Reported_Projection",
    "spectral": "Reported_SpectralReport",
    "comparison": "Reported_Comparison",
}
# schemathesis does not know tus's media type.
HOOKS = """import schemathesis
schemathesis.serializer.alias("application/offset+octet-stream", "application/octet-stream")
"""
PATIENCE_SECONDS = 60


def expect(holds: object, complaint: object) -> None:
    if not holds:
        raise AssertionError(complaint)


@contextmanager
def serving(binary: Path, folder: Path, **settings: str) -> Iterator[Service]:
    """The fuzzer deletes what it finds, so the caller's own database and storage must not be inherited."""
    kept = ("FOREBEAR_API_KEY", "FOREBEAR_LOG", "FOREBEAR_POSTGRES_BIN")
    environment = {name: value for name, value in ENVIRONMENT.items() if name in kept or "FOREBEAR_" not in name}
    settings |= {"offline": "true", "hub_cache": str(folder / "hub"), "max_writes_per_second": "100000"}
    environment |= {f"FOREBEAR_{name.upper()}": value for name, value in settings.items()}
    with patch.dict(ENVIRONMENT, environment, clear=True), Service(binary, folder, FIXTURES) as service:
        service.register("llama")
        yield service


def run_tool(*command: str | Path, folder: Path) -> int:
    """Runs a program that is installed beside this Python, whether or not that is on the PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(command, cwd=folder, env={**os.environ, "PATH": path}).returncode


@dataclass
class Subject:
    """A server that holds one of everything."""

    options: argparse.Namespace
    service: Service
    scratch: Path
    archive: Path
    document: Any
    jobs: list[Any]
    upload: str

    def get(self, route: str) -> Any:
        return json.loads(self.service.send(route))

    def tus(self) -> TusClient:
        return TusClient(f"{self.service.url}/v1/tus", headers={"Authorization": f"Bearer {KEY}"})


def seed(options: argparse.Namespace, service: Service, scratch: Path) -> Subject:
    archive = scratch / "llama.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(FIXTURES / "llama", "llama")
    for route, file in SETS.items():
        service.post(f"/{route}?name=own", file.read_bytes())
    upload = service.post("/uploads", archive.read_bytes())["id"]

    with service.opener.open(f"{service.url}/openapi.json") as answer:
        document = json.load(answer)
    (scratch / "openapi.json").write_text(json.dumps(document))
    schemas = document["components"]["schemas"]

    discovery = service.post("/discoveries", {"model": "llama", "probe_set": "own", "groups": ["cats"]})
    sets = {"concept_set": "own", "treebank": "own", "paired_contexts": "own"}
    spectral = {"analyses": schemas["SpectralAnalysis"]["enum"], "sae": "own", "sae_layer": 1, **sets}
    comparison = {"analyses": schemas["ComparisonAnalysis"]["enum"], **sets}
    requests = [
        ("/models", {"source": "file:gpt2", "name": "gpt2", "reference": True}),
        ("/attributions", {"suspect": f"upload:{upload}", "claimed_base": "gpt2"}),
        ("/attributions", {"suspect": "gpt2", "against": ["llama"], "depth": "quick"}),
        # With no tokenizer, this reference cannot be read.
        ("/attributions", {"suspect": "gpt2", "against": ["llama", "file:families/qwen2"], "depth": "quick"}),
        ("/sweeps", {"model": "llama", "groups": ["cats"], "layers": [1], "controls": True}),
        ("/projections", {"discovery": discovery["id"], "texts": ["Why do cats purr?"]}),
        ("/spectral-reports", {"model": "llama", **spectral}),
        ("/comparisons", {"models": ["llama", "gpt2"], **comparison}),
    ]
    jobs = [discovery, *(service.post(route, request) for route, request in requests)]
    for job in jobs:
        result_of(job)
    missing = set(schemas["JobKind"]["enum"]) - {job["kind"] for job in jobs}
    expect(not missing, f"no job of these kinds is seeded: {missing}")
    return Subject(options, service, scratch, archive, document, jobs, upload)


def answers(subject: Subject) -> None:
    """Real jobs' answers fit their schemas."""
    components, faults = subject.document["components"], list[str]()

    def validate(name: str, schema: Any, answer: Any) -> None:
        validator = jsonschema_rs.Draft202012Validator({**schema, "components": components}, validate_formats=True)
        faults.extend(
            f"{name} at {one.instance_path}: ...{one.message[-150:]}" for one in validator.iter_errors(answer)
        )

    for job in subject.jobs:
        kind = job["kind"]
        # Against the union alone, a result could pass by fitting another kind's schema.
        validate(kind, {"$ref": f"#/components/schemas/{RESULTS[kind]}"}, job["result"])
        for part in ["", "/result", *(["/attestation"] if kind == "attribution" else [])]:
            content = subject.document["paths"][f"/v1/jobs/{{id}}{part}"]["get"]["responses"]["200"]["content"]
            validate(
                f"{kind} job{part}", content["application/json"]["schema"], subject.get(f"/jobs/{job['id']}{part}")
            )
    expect(not faults, "\n".join(faults))


def client(subject: Subject) -> None:
    """A generated client runs an attribution, and reads every kind of job."""
    generate = ["generate", "--path=openapi.json", "--meta=none", "--output-path=generated"]
    expect(run_tool("openapi-python-client", *generate, folder=subject.scratch) == 0, "no client was generated")
    sys.path.append(str(subject.scratch))
    package, models, attribute, get_job = (
        importlib.import_module(f"generated{name}")
        for name in ("", ".models", ".api.analyses.attribute", ".api.jobs.get_job")
    )
    with package.AuthenticatedClient(subject.service.url, token=KEY) as caller:
        request = models.AttributionRequest(suspect="file:llama", against=["gpt2", "llama"])
        job = attribute.sync(client=caller, body=request, prefer=f"wait={PATIENCE_SECONDS}")
        expect(job.result.verdict == "derived" and job.result.parent == "llama", job)
        types = {job["kind"]: type(get_job.sync(job["id"], client=caller).result) for job in subject.jobs}
        expect(len(set(types.values())) == len(types) and dict not in types.values(), types)


def tus(subject: Subject) -> None:
    """tuspy stops half way, and a new uploader that knows only the URL sends the rest."""
    chunk = subject.archive.stat().st_size // 8
    first = subject.tus().uploader(str(subject.archive), chunk_size=chunk, metadata={"filename": "llama.tar"})
    first.upload(stop_at=4 * chunk)
    second = subject.tus().uploader(str(subject.archive), chunk_size=chunk, url=first.url)
    expect(second.offset == 4 * chunk, f"resumed at {second.offset}, not {4 * chunk}")
    second.upload()
    result = subject.service.job("/attributions", {"suspect": f"upload:{first.url.rsplit('/')[-1]}", "depth": "quick"})
    expect((result["verdict"], result["parent"]) == ("derived", "llama"), result)


def webhook(subject: Subject) -> None:
    """The Standard Webhooks library accepts a delivery, and refuses it once changed."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received.append((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(204)
            self.end_headers()

    with (
        HTTPServer(("127.0.0.1", 0), Receiver) as receiver,
        serving(subject.options.binary, subject.scratch / "webhooks", webhook_allow="127.0.0.1") as service,
    ):
        secret = service.post("/webhooks", {"url": f"http://127.0.0.1:{receiver.server_port}/"})["secret"]
        job = service.post("/attributions", {"suspect": "file:llama", "depth": "quick"})
        receiver.timeout = PATIENCE_SECONDS
        receiver.handle_request()
    expect(received, "nothing was delivered")
    body, headers = received[0]
    event = Webhook(secret).verify(body, headers)
    expect((event["type"], event["data"]["id"]) == ("job.succeeded", job["id"]), event)
    try:
        Webhook(secret).verify(body.replace(b"succeeded", b"failed"), headers)
    except WebhookVerificationError:
        return
    raise AssertionError("a changed delivery was accepted")


def metrics(subject: Subject) -> None:
    """Prometheus's client parses the metrics."""
    families = {one.name: one for one in text_string_to_metric_families(subject.service.send("/metrics").decode())}
    expect(families["forebear_database_up"].samples[0].value == 1, "the database is said to be down")
    expect(families["forebear_http_request_seconds"].type == "histogram", "requests have no histogram")
    untyped = [name for name, family in families.items() if family.type == "unknown"]
    expect(not untyped, f"these have no type: {untyped}")


def fuzzer_settings(subject: Subject) -> dict[str, Any]:
    """Mixes real names and ids into what is generated, which would otherwise get no further than a 404."""
    service, dictionaries = subject.service, dict[str, Any]()

    def among(*values: str) -> dict[str, Any]:
        name = f"values{len(dictionaries)}"
        dictionaries[name] = {"values": values}
        return {"dictionary": name, "probability": 0.8}

    resumable = subject.tus().uploader(str(subject.archive), chunk_size=1024)
    resumable.upload_chunk()
    ids = {
        "jobs": among(*(job["id"] for job in subject.jobs)),
        "uploads": among(subject.upload),
        "keys": among(service.post("/keys", {"name": "own", "scopes": ["read"]})["id"]),
        "tus": among(resumable.url.rsplit("/")[-1]),
    }
    models, own = among("llama", "gpt2"), among("own")
    service.post("/projects", {"name": "own"})
    parameters = {
        "header.Prefer": "wait=1",
        "header.Tus-Resumable": among("1.0.0"),
        "header.Upload-Offset": among("1024"),
        "path.name": among(*sorted({name for job in subject.jobs for name in job["artifacts"]})),
        "body.source": among("file:llama", f"upload:{subject.upload}"),
        "body.discovery": among(subject.jobs[0]["id"]),
        **dict.fromkeys(["path.model", "body.model", "body.models[*]", "body.suspect", "body.against[*]"], models),
        **dict.fromkeys(["path.set", "path.project", "body.probe_set", "body.concept_set", "body.corpus"], own),
        **dict.fromkeys(["body.treebank", "body.paired_contexts", "body.sae"], own),
    }
    operations = [
        # The stream of a finished job ends.
        {"include-operation-id": "get_events", "parameters": {"path.id": subject.jobs[0]["id"]}},
        *({"include-path-regex": f"^/v1/{route}/", "parameters": {"path.id": real}} for route, real in ids.items()),
    ]
    return {"hooks": "hooks", "dictionaries": dictionaries, "parameters": parameters, "operations": operations}


def failures_of_the_server(subject: Subject) -> list[str]:
    """A job's failure is sent with status 200, so no check of answers sees it."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while unfinished := [
        job for state in ("queued", "running") for job in subject.get(f"/jobs?status={state}")["items"]
    ]:
        expect(time.monotonic() < deadline, f"these do not end: {[job['request'] for job in unfinished]}")
        time.sleep(0.2)
    failures, cursor = [], ""
    while True:
        page = subject.get(f"/jobs?status=failed{cursor}")
        failures += [f"{job['request']}: {job['error']}" for job in page["items"] if job["error"]["status"] >= 500]
        if not page["next_cursor"]:
            return failures
        cursor = f"&cursor={page['next_cursor']}"


def fuzz(subject: Subject) -> None:
    """schemathesis finds no server error and no mismatch with the document."""
    options = subject.options
    (subject.scratch / "schemathesis.toml").write_text(tomli_w.dumps(fuzzer_settings(subject)))
    (subject.scratch / "hooks.py").write_text(HOOKS)
    command = ["schemathesis", "run", "openapi.json", f"--url={subject.service.url}", f"--header={AUTHORIZATION}"]
    command += [f"--checks={options.checks}", f"--seed={options.seed}", f"--max-examples={options.examples}"]
    command += ["--phases=examples,coverage,fuzzing", "--request-timeout=30", "--generation-database=none"]
    command += ["--suppress-health-check=all", "--continue-on-failure", "--no-shrink"]
    # Deletions come last, so that the other operations find what was seeded.
    status = run_tool(*command, "--exclude-method=DELETE", folder=subject.scratch)
    failures = failures_of_the_server(subject)
    status |= run_tool(*command, "--include-method=DELETE", folder=subject.scratch)
    expect(not failures, "\n".join(failures))
    expect(status == 0, "see schemathesis's report above")
    # Had the fuzzer revoked its own key, it would have tested nothing but refusals.
    subject.get("/key")


# The fuzzer is last, since it deletes what the others need.
STEPS = {step.__name__: step for step in (answers, client, tus, webhook, metrics, fuzz)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="the steps to run")
    parser.add_argument("--checks", default=",".join(CHECKS), help="schemathesis's checks, with commas, or `all`")
    parser.add_argument("--examples", type=int, default=20, help="random requests for each operation")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"

    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch, serving(options.binary, Path(scratch, "data")) as service:
        subject = seed(options, service, Path(scratch))
        for step in (step for name, step in STEPS.items() if name in options.only):
            try:
                step(subject)
                outcomes[step] = "ok"
            except Exception:
                traceback.print_exc()
                outcomes[step] = "FAILED"
    for step, outcome in outcomes.items():
        print(f"{outcome:7}{step.__name__:9}{step.__doc__}")
    return int("FAILED" in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
