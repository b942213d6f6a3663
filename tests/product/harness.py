"""Starts the real binary, and talks to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

import boto3
import openai
from botocore.config import Config
from huggingface_hub import try_to_load_from_cache

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("TEST_BINARY") or str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/tailrace")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reference(model=MODEL):
    """What transformers makes of this model, from tests/reference/real.py."""
    return json.loads((ROOT / f"tests/reference/{model.split('/')[1]}.json").read_text())


def folder_of(model, target, leave_out=()):
    """A folder of links to a hub model's files, which the binary fetches."""
    assert tailrace("run", model, "a", "--max-tokens", 1).returncode == 0
    target.mkdir(exist_ok=True)
    for path in Path(try_to_load_from_cache(model, "config.json")).parent.iterdir():
        if path.name not in leave_out:
            (target / path.name).symlink_to(path)
    return target


def environment(changes):
    return {name: value for name, value in (os.environ | (changes or {})).items() if value is not None}


def tailrace(*arguments, env=None, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment(env), timeout=900, **options)


def assert_fails(result, *causes):
    lines = result.stderr.splitlines()
    assert result.returncode == 1 and len(lines) == 1 and lines[0].startswith("error: "), result
    assert all(cause in lines[0] for cause in causes), lines[0]


def physical_cores():
    """Those that this process may use, by lscpu."""
    lines = subprocess.check_output(["lscpu", "--parse=CPU,CORE"], text=True).splitlines()
    core_of = dict(map(int, line.split(",")) for line in lines if not line.startswith("#"))
    return len({core_of[cpu] for cpu in os.sched_getaffinity(0)})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, *arguments, env=None, wrapper=(), wait=True):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [*wrapper, BINARY, "serve", *map(str, arguments), "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(env))
        self.log = ""
        self.reader = threading.Thread(target=self.read_log)
        self.reader.start()
        if wait:
            wait_for(lambda: "Try: " in self.log or not self.reader.is_alive(), seconds=900)
            assert "Try: " in self.log, self.log

    def read_log(self):
        for line in self.process.stderr:
            self.log += line

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.reader.join()
        assert "panicked" not in self.log, self.log

    def send(self, method, path, body=None, headers=None):
        """Sends a request, and returns its connection without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def call(self, method, path, body=None, headers=None):
        reply = self.send(method, path, body, headers).getresponse()
        return reply.status, reply.read().decode()

    def post(self, path, body, headers=None, status=200):
        """The reply's JSON, which must have this status."""
        actual, reply = self.call("POST", path, body, headers)
        assert actual == status, (path, actual, reply)
        return json.loads(reply)

    def refusal(self, path, body, headers=None):
        """The status of an error in any dialect, and its message."""
        status, reply = self.call("POST", path, body, headers)
        assert status >= 400, (path, reply)
        error = json.loads(reply).get("error", reply)
        return status, error["message"] if isinstance(error, dict) else error

    def health(self):
        status, body = self.call("GET", "/health")
        assert status == 200, body
        return json.loads(body)

    def threads(self):
        return int(re.search(r"(\d+) (?:pinned )?thread", self.log)[1])

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="unused"):
        # It takes seconds to import, and few tests need it.
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def runtime(self, service="sagemaker-runtime", **options):
        config = Config(retries={"total_max_attempts": 1}, read_timeout=300)
        return boto3.client(service, endpoint_url=self.url, config=config, **options)

    def bedrock(self, **options):
        return self.runtime("bedrock-runtime", **options)

    def records(self):
        """Those of requests, in a log of JSON."""
        return [json.loads(line) for line in self.log.splitlines() if '"request_id"' in line]
