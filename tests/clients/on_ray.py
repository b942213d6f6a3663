"""Tests on a Ray cluster of two nodes. test_ray.py runs them, on loopback."""

import http.client
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import ray
import tailrace.ray
import yaml
from harness import ROOT, free_port, reference, wait_for
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve.schema import ServeDeploySchema

MODEL, PORT, CLIENT_PORT = os.environ["MODEL_FOLDER"], free_port(), free_port()
COMPLETION, CHAT = reference()["completion"], reference()["chat"]
SHORT = {"prompt": COMPLETION["prompt"], "max_tokens": len(COMPLETION["ids"]), "temperature": 0}
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    os.environ["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(
        initialize_head=True, head_node_args=node | {"include_dashboard": False, "ray_client_server_port": CLIENT_PORT}
    )
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": PORT})
        yield cluster
        serve.shutdown()
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(autouse=True)
def no_application_is_left():
    yield
    serve.delete("default")


def call(path, body=None, **headers):
    data = body and json.dumps(body).encode()
    return urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{PORT}{path}", data, {"Content-Type": "application/json"} | headers),
        timeout=120,
    )


def replicas(app="default"):
    controller = serve.context._get_global_client()._controller
    details = ray.get(controller.get_serve_instance_details.remote())["applications"][app]["deployments"]["Tailrace"]
    return [it for it in details["replicas"] if it["state"] == "RUNNING"]


def cpu_ticks(replica):
    return sum(map(int, Path(f"/proc/{replica['pid']}/stat").read_text().rpartition(")")[2].split()[11:13]))


def working(among):
    """Those that compute for a quarter of the next half second."""
    before = [cpu_ticks(it) for it in among]
    time.sleep(0.5)
    return [it for it, ticks in zip(among, before, strict=True) if cpu_ticks(it) - ticks > 12]


def test_two_replicas_serve_every_dialect_and_one_is_replaced():
    arguments = {
        "model": MODEL,
        "num_replicas": "2",
        "max_replicas_per_node": "1",
        "health_check_period_s": "1",
        "speculate": "off",
        "allow_origin": "https://ours.example",
    }
    handle = serve.run(tailrace.ray.app(arguments))
    both = wait_for(lambda: len(found := replicas()) == 2 and found)
    assert len({it["node_id"] for it in both}) == 2 and {it["node_ip"] for it in both} == {"127.0.0.1"}

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="unused", max_retries=0)
    chunks = client.chat.completions.create(model="any", messages=CHAT["messages"], temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == CHAT["text"]
    tgi = {"inputs": SHORT["prompt"], "parameters": {"max_new_tokens": SHORT["max_tokens"]}}
    assert json.load(call("/generate", tgi))["generated_text"] == COMPLETION["text"]
    assert "".join(it.text for it in tailrace.decode(call("/endpoints/a/invocations-response-stream", tgi))).endswith(
        COMPLETION["text"]
    )
    rows = json.load(call("/", [{"text": ["Once upon", "Long ago"]}]))
    assert [row["responses"][:8] for row in rows] == ["Once upo", "Long ago"]
    assert handle.generate.remote(CHAT["messages"]).result().text == CHAT["text"]
    assert "".join(it.text for it in handle.options(stream=True).stream.remote(CHAT["messages"])) == CHAT["text"]
    with pytest.raises(urllib.error.HTTPError, match="400"):
        call("/v1/completions", SHORT | {"top_p": 7})
    with pytest.raises(urllib.error.HTTPError, match="413"):
        call("/v1/completions", {"prompt": "a" * (7 << 20)})
    for header in ({"Origin": "https://theirs.example"}, {"Host": "theirs.example"}):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            call("/v1/completions", SHORT, **header)
    allowed = call("/v1/models", Origin="https://ours.example")
    assert allowed.headers["Access-Control-Allow-Origin"] == "https://ours.example"

    # Streams that would take minutes arrive as they are written, and end with their readers.
    with call("/v1/completions", ENDLESS) as first, call("/v1/completions", ENDLESS) as second:
        assert first.readline().startswith(b"data: ") and second.readline().startswith(b"data: ")
        wait_for(lambda: working(both) == both, seconds=10)
    wait_for(lambda: not working(both), seconds=10)
    unstreamed = http.client.HTTPConnection("127.0.0.1", PORT)
    unstreamed.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": False}))
    wait_for(lambda: working(both))
    unstreamed.close()
    wait_for(lambda: not working(both), seconds=10)

    doomed = tailrace.open(f"http://127.0.0.1:{PORT}").stream("a", max_tokens=8000, ignore_eos=True)
    next(doomed)
    [busy] = wait_for(lambda: len(found := working(both)) == 1 and found)
    [other] = [it for it in both if it != busy]
    os.kill(busy["pid"], signal.SIGKILL)
    with pytest.raises(tailrace.GenerationError):
        list(doomed)
    with ThreadPoolExecutor() as pool:
        texts = pool.map(lambda _: json.load(call("/v1/completions", SHORT))["choices"][0]["text"], range(4))
        assert list(texts) == [COMPLETION["text"]] * 4
    pids = wait_for(lambda: len(found := {it["pid"] for it in replicas()} - {busy["pid"]}) == 2 and found)
    assert other["pid"] in pids


def test_replicas_scale_on_load_and_overload_is_refused():
    quickly = {"upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    serve.run(
        tailrace.ray.deployment(
            MODEL, max_replicas=2, max_batch=2, speculate="off", max_queued_requests=1, autoscaling_config=quickly
        ),
        route_prefix="/a",
    )
    assert len(replicas()) == 1
    streams = [call("/a/v1/completions", ENDLESS) for _ in range(2)]
    wait_for(lambda: len(replicas()) == 2)
    streams += [call("/a/v1/completions", ENDLESS) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        late = [pool.submit(call, "/a/v1/completions", SHORT) for _ in range(2)]
        [refused] = wait_for(lambda: [it for it in late if it.done()])
        assert refused.exception().code == 503
        for stream in streams:
            stream.close()
    assert [json.load(it.result())["choices"][0]["text"] for it in late if it is not refused] == [COMPLETION["text"]]


def test_the_notebook_deploys_through_ray_client():
    cells = json.loads((ROOT / "examples/ray_serve.ipynb").read_text())["cells"]
    [parameters, *others] = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    own = f"model_id, num_cpus = {MODEL!r}, 1; address, port = 'ray://127.0.0.1:{CLIENT_PORT}', {PORT}"
    printed = subprocess.run(
        [sys.executable, "-c", "\n".join([parameters, own, *others])], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert "In a shocking finding" in printed and "Streamed: " in printed


def test_the_manifest_is_a_serve_config_that_builds():
    manifest = yaml.safe_load((ROOT / "examples/rayservice.yaml").read_text())
    [application] = ServeDeploySchema(**yaml.safe_load(manifest["spec"]["serveConfigV2"])).applications
    assert application.import_path == "tailrace.ray:app" and isinstance(
        tailrace.ray.app(application.args), serve.Application
    )
    with pytest.raises(TypeError, match="no option `replicas`"):
        tailrace.ray.app({"model": MODEL, "replicas": "2"})
