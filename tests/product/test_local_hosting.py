"""The instances of `tailrace local`, and the runtime API in front of them."""

import io
import json
import os
import signal
import socket
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import EventStreamError
from cloud import Local, Moto, is_alive, refused, statistic
from harness import ROOT, wait_for


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Local(tmp_path_factory.mktemp("local")) as local:
        local.client("s3").create_bucket(Bucket="models")
        local.endpoint("plain")
        yield local


def about(local, name, **fields):
    return json.load(local.invoke(name, b"{}", **fields)["Body"])


def tar_gz(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        # As the SageMaker SDK packs.
        archive.add(ROOT, "/", recursive=False)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def put(cloud, objects):
    for key, body in objects.items():
        cloud.client("s3").put_object(Bucket="models", Key=key, Body=body)


def test_an_invocation_is_passed_on_as_sagemaker_does(local):
    reply = local.invoke("plain", b"{}", ContentType="a/b", Accept="c/d", CustomAttributes="eula=true", InferenceId="7")
    headers = json.load(reply["Body"])["headers"]
    assert set(headers) == {
        "host",
        "content-length",
        "content-type",
        "accept",
        "x-amzn-sagemaker-custom-attributes",
        "x-amzn-sagemaker-inference-id",
    }
    assert (headers["content-type"], headers["accept"]) == ("a/b", "c/d")
    assert (reply["ContentType"], reply["CustomAttributes"], reply["InvokedProductionVariant"]) == (
        "application/json",
        "from=container",
        "AllTraffic",
    )
    assert json.loads(b"".join(local.stream("plain", b"{}", Accept="e/f")))["headers"]["accept"] == "e/f"
    for call in (local.invoke, local.stream):
        with refused("ModelError", "Received client error (429) from primary") as caught:
            call("plain", b'{"status": 429}')
        assert (caught.value.response["OriginalStatusCode"], caught.value.response["OriginalMessage"]) == (429, "xxx")
    for name in ("absent", "PLAIN"):
        with refused("ValidationError", "not found"):
            local.invoke(name, b"{}")


def test_the_limits_on_size(local):
    limit = 6_291_456
    assert local.invoke("plain", b"{}".ljust(limit))["Body"].read()
    assert len(local.invoke("plain", json.dumps({"status": 200, "bytes": limit}))["Body"].read()) == limit
    with refused("ValidationError", "oversized"):
        local.invoke("plain", b"{}".ljust(limit + 1))
    with refused("ModelError", "over the limit"):
        local.invoke("plain", json.dumps({"status": 200, "bytes": limit + 1}))
    with refused("ValidationError", "Custom-Attributes"):
        local.invoke("plain", b"{}", CustomAttributes="x" * 1025)


def test_a_stream_arrives_as_it_is_written_and_a_break_is_told(local, tmp_path):
    parts = local.stream("plain", json.dumps({"parts": ["one", "two"], "gate": str(tmp_path / "gate"), "break": True}))
    assert next(parts) == b"one"
    (tmp_path / "gate").touch()
    assert next(parts) == b"two"
    with pytest.raises(EventStreamError, match="ModelStreamError"):
        next(parts)


def test_the_three_limits_of_sixty_seconds(local, tmp_path):
    """They are waited for together."""
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Local(tmp_path, "--s3", f"http://127.0.0.1:{silent.getsockname()[1]}") as other,
    ):
        other.endpoint("slow", {"ModelDataDownloadTimeoutInSeconds": 60}, data="s3://far/model/", wait=False)
        local.endpoint("ill", {"ContainerStartupHealthCheckTimeoutInSeconds": 60}, NEVER_HEALTHY="1", wait=False)
        with ThreadPoolExecutor() as pool:
            streamed = pool.submit(lambda: list(local.stream("plain", b'{"sleep": 61, "parts": ["late"]}')))
            with refused("ModelError", "server error (0)") as caught:
                local.invoke("plain", b'{"sleep": 61}')
        assert "timed out" in str(caught.value) and streamed.result() == [b"late"]
        assert "more than 60 seconds" in other.settled("slow")["FailureReason"]
    assert "did not pass the ping health check" in local.settled("ill")["FailureReason"]


def test_traffic_follows_the_weights_and_the_target(local):
    local.endpoint(
        "split",
        *({"VariantName": name, "InitialVariantWeight": weight} for name, weight in zip("ABC", (3, 1, 0), strict=True)),
    )

    def shares(calls):
        return Counter(local.invoke("split", b'{"status": 200}')["InvokedProductionVariant"] for _ in range(calls))

    # Six standard deviations.
    drawn = shares(400)
    assert set(drawn) == {"A", "B"} and abs(drawn["A"] - 300) < 52
    pid = about(local, "split", TargetVariant="C")["pid"]
    with refused("ValidationError", "Variant D not found"):
        local.invoke("split", b"{}", TargetVariant="D")
    wishes = [{"VariantName": name, "DesiredWeight": 0} for name in "AB"] + [
        {"VariantName": "C", "DesiredWeight": 1, "DesiredInstanceCount": 2}
    ]
    local.client("sagemaker").update_endpoint_weights_and_capacities(
        EndpointName="split", DesiredWeightsAndCapacities=wishes
    )
    assert [it["CurrentInstanceCount"] for it in local.settled("split")["ProductionVariants"]] == [1, 1, 2]
    assert shares(20) == {"C": 20}
    pids = {about(local, "split")["pid"] for _ in range(40)}
    assert len(pids) == 2 and pid in pids


def test_artifacts_arrive_by_sagemakers_rules(local):
    put(local, {"ok/a": b"1", "ok/sub/b": b"22", "okay": b"no", "marked/sub/": b"", "dots/../x": b""})
    put(local, {"ok.tar.gz": tar_gz({"./c/d": b"333"}), "bad.tar.gz": b"text", "out.tar.gz": tar_gz({"../../x": b""})})
    for name, data, files in [("prefix", "ok/", {"a": 1, "sub/b": 2}), ("packed", "ok.tar.gz", {"c/d": 3})]:
        local.endpoint(name, data=f"s3://models/{data}")
        assert about(local, name)["files"] == files
    causes = {
        "none/": "no such object",
        "marked/": "not a file's name",
        "dots/": "not a file's name",
        "bad.tar.gz": "tar.gz",
        "out.tar.gz": "leave",
    }
    for index, (data, cause) in enumerate(causes.items()):
        reason = local.endpoint(f"bad{index}", data=f"s3://models/{data}")["FailureReason"]
        assert reason.startswith("Failed to download model data") and cause in reason, reason
        assert (
            local.client("logs").filter_log_events(logGroupName=f"/aws/sagemaker/Endpoints/bad{index}")["events"] == []
        )
    assert not (local.state / "x").exists() and not (local.state / "instances/x").exists()


def test_artifacts_come_from_another_s3(tmp_path):
    with Moto(tmp_path) as moto, Local(tmp_path, "--s3", moto.url) as local:
        moto.client("s3").create_bucket(Bucket="models")
        put(moto, {"m/large": os.urandom(9 << 20), "m/sub/empty": b""})
        local.endpoint("far", data="s3://models/m/")
        assert about(local, "far")["files"] == {"large": 9 << 20, "sub/empty": 0}


def test_a_model_chooses_no_program_path_or_address(local):
    reserved = {
        "PATH": "x",
        "LD_PRELOAD": "x",
        "SAGEMAKER_BIND_TO_PORT": "1",
        "TAILRACE_HOST": "x",
        "PYTHONPATH": "x",
        "UVICORN_APP_DIR": "x",
        "ELSEWHERE": "/etc",
    }
    local.endpoint("guarded", **reserved, PLAIN="$(id) 'x'", INSIDE="/opt/ml/model/a")
    env = about(local, "guarded")["env"]
    assert (
        all(env.get(name) != value for name, value in reserved.items())
        and "ignores the model's LD_PRELOAD" in local.log
    )
    assert (env["PLAIN"], env["INSIDE"]) == ("$(id) 'x'", env["SM_MODEL_DIR"] + "/a")

    outside = ROOT / "crates/model/tests/compiled-1/exact"
    put(local, {"settings/serving.properties": f"option.model_id={outside}".encode()})
    assert local.endpoint("by-file", image="any", data="s3://models/settings/")["EndpointStatus"] == "Failed"
    assert "outside the model's artifacts" in local.log
    assert local.endpoint("by-variable", image="any", TAILRACE_MODEL=str(outside))["EndpointStatus"] == "Failed"
    assert "[by-variable/AllTraffic] error: name a model" in local.log


def test_a_model_keeps_its_harmless_variables(local):
    harmless = {"API_PREFIX": "/v1", "HEALTH_PATH": "/ping", "ENV": "prod", "NODE_ENV": "production", "GIT_SHA": "abc"}
    local.endpoint("harmless", **harmless)
    assert about(local, "harmless")["env"].items() >= harmless.items()


@pytest.mark.parametrize("uses_another_s3", [False, True])
def test_an_instance_gets_only_the_promised_variables_of_the_shell(local, tmp_path, uses_another_s3):
    flags = ["--s3", local.url] if uses_another_s3 else []
    private = dict.fromkeys(
        ["GITHUB_TOKEN", "OPTION_DTYPE", "HF_MODEL_ID", "TAILRACE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"], "mine"
    )
    promised = {"PATH": os.environ["PATH"], "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_1", "no_proxy": "127.0.0.1"}
    credentials = {"AWS_SECRET_ACCESS_KEY": "real", "AWS_SESSION_TOKEN": "real"}
    with Local(tmp_path, *flags, env=private | promised | credentials) as other:
        other.endpoint("plain")
        env = about(other, "plain")["env"]
    assert env.items() >= promised.items() and not env.keys() & private.keys()
    assert {name: value for name, value in env.items() if value == "real"} == (credentials if flags else {})


def test_an_instance_that_crashes_or_falls_ill_is_replaced(local):
    local.endpoint("frail")
    first = about(local, "frail")
    os.kill(first["pid"], signal.SIGKILL)
    wait_for(lambda: not is_alive(first["helper"]))
    second = json.load(local.invoke("frail", b'{"fall_ill": true}')["Body"])
    wait_for(lambda: not is_alive(second["pid"]))
    assert about(local, "frail")["pid"] not in (first["pid"], second["pid"])
    assert local.describe("frail")["EndpointStatus"] == "InService"


def test_an_update_drops_no_request(local, tmp_path):
    local.endpoint("moving", SAYS="old")
    local.model("new", SAYS="new")
    local.config("new")
    old, is_over = about(local, "moving")["pid"], threading.Event()
    held = local.stream("moving", json.dumps({"parts": ["one", "two"], "gate": str(tmp_path / "gate")}))
    assert next(held) == b"one"

    def keep_calling():
        answers = []
        while not is_over.is_set():
            answers.append(
                json.load(local.invoke("moving", b'{"inputs": "", "sleep": 0.02}')["Body"])[0]["generated_text"]
            )
        return answers

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        local.client("sagemaker").update_endpoint(EndpointName="moving", EndpointConfigName="new")
        assert local.settled("moving")["EndpointConfigName"] == "new"
        wait_for(lambda: about(local, "moving")["env"]["SAYS"] == "new")
        is_over.set()
    assert all(caller.result() == sorted(caller.result(), reverse=True) != [] for caller in callers)
    assert is_alive(old)
    (tmp_path / "gate").touch()
    assert list(held) == [b"two"]
    wait_for(lambda: not is_alive(old))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_state_outlives_the_server_and_no_child_does(tmp_path, how):
    with Local(tmp_path) as local:
        local.client("s3").create_bucket(Bucket="models")
        put(local, {"m/a": b"1"})
        for name in ("running", "updating"):
            local.endpoint(name, data="s3://models/m/")
        local.endpoint("creating", wait=False, WAITS_FOR=str(tmp_path / "gate")[1:])
        local.client("sagemaker").update_endpoint(EndpointName="updating", EndpointConfigName="creating")
        children, state = about(local, "running"), local.everything()
        wait_for(lambda: "Invocations" in (local.state / "metrics.jsonl").read_text())
        local.process.send_signal(how)
        local.process.wait()
        wait_for(lambda: not is_alive(children["pid"]) and not is_alive(children["helper"]))

        (tmp_path / "gate").touch()
        local.start()
        assert local.everything() == state and statistic(local.client("cloudwatch"), "running", "Invocations") == [1]
        assert about(local, "running")["files"] == {"a": 1}
        for name in ("creating", "updating"):
            assert [local.settled(name)[key] for key in ("EndpointStatus", "EndpointConfigName")] == [
                "InService",
                "creating",
            ]
