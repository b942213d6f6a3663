"""Asynchronous inference and batch transform in `tailrace local`, through boto3 alone."""

import gzip
import json

import pytest
from cloud import FAKE, Local, refused, tar_gz
from harness import Server, wait_for

QUEUE = {
    "OutputConfig": {"S3OutputPath": "s3://mine/output", "S3FailurePath": "s3://mine/failure"},
    "ClientConfig": {"MaxConcurrentInvocationsPerInstance": 1},
}
JSON_LINES = "application/jsonlines"


@pytest.fixture
def local(tmp_path):
    with Local(tmp_path) as local:
        local.client("s3").create_bucket(Bucket="mine")
        yield local


def test_a_queue_answers_into_s3_and_loses_nothing_to_a_kill(local):
    local.model("queue")
    local.config("queue", AsyncInferenceConfig=QUEUE)
    local.client("sagemaker").create_endpoint(EndpointName="queue", EndpointConfigName="queue")
    local.settled("queue")
    local.endpoint("real-time")

    def enqueue(name="queue", **fields):
        return local.client("sagemaker-runtime").invoke_endpoint_async(EndpointName=name, **fields)

    slow = enqueue(Body=b'{"sleep": 1}')
    stored = enqueue(
        InputLocation=local.put("s3://mine/in", b"{}"), ContentType="a/b", InferenceId="7", Filename="out.json"
    )
    failing, absent = enqueue(Body=b'{"status": 400}'), enqueue(InputLocation="s3://mine/absent")
    local.kill()
    local.start()
    assert b"no such object" in wait_for(lambda: local.get(absent["FailureLocation"]))
    assert b"answered 400: xxx" in local.get(failing["FailureLocation"]) and not local.get(failing["OutputLocation"])
    assert local.get(slow["OutputLocation"]) and stored["OutputLocation"] == "s3://mine/output/out.json"
    headers = json.loads(local.get(stored["OutputLocation"]))["headers"]
    assert (headers["content-type"], headers["x-amzn-sagemaker-inference-id"], stored["InferenceId"]) == (
        "a/b",
        "7",
        "7",
    )

    for call in (lambda: local.invoke("queue", b"{}"), lambda: enqueue("real-time", Body=b"{}")):
        with refused("ValidationError", "does not support this inference type"):
            call()
    with refused("ValidationError", "128,000"):
        enqueue(Body=b" " * 128_001)


@pytest.mark.parametrize("how", [True, "slowly"])
def test_a_crash_fails_its_own_request_and_none_that_wait(tmp_path, how):
    # The shell outlives the server, so that for a second the instance takes no connection and is not known to be gone.
    with Local(tmp_path, "--container", FAKE.replace("fake=", "wrapped=", 1) + "; sleep 1") as local:
        local.client("s3").create_bucket(Bucket="mine")
        local.model("queue", image="wrapped")
        local.config("queue", AsyncInferenceConfig=QUEUE)
        local.client("sagemaker").create_endpoint(EndpointName="queue", EndpointConfigName="queue")
        local.settled("queue")
        runtime = local.client("sagemaker-runtime")
        bodies = [json.dumps({"sleep": 0.3, "crash": how}).encode(), b"{}", b"{}"]
        [crash, *others] = [runtime.invoke_endpoint_async(EndpointName="queue", Body=body) for body in bodies]
        wait_for(lambda: local.get(crash["FailureLocation"]) and all(local.get(it["OutputLocation"]) for it in others))


def test_plain_prompts_are_records_too(tiny):
    with Server(tiny) as server:
        lines = server.call("POST", "/invocations", '"abc"\n"def"\n', {"Content-Type": JSON_LINES})[1].splitlines()
        assert [json.loads(line)[:3] for line in lines] == ["abc", "def"]


def transform(local, name, model, source, wait=True, **fields):
    given = {"DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": source}}, "SplitType": "Line"}
    sagemaker = local.client("sagemaker")
    sagemaker.create_transform_job(
        TransformJobName=name,
        ModelName=model,
        TransformInput=given | {"ContentType": JSON_LINES} | fields.pop("TransformInput", {}),
        TransformOutput={"S3OutputPath": f"s3://mine/{name}", "AssembleWith": "Line", "Accept": JSON_LINES},
        TransformResources={"InstanceType": "ml.m5.large", "InstanceCount": 1},
        **fields,
    )
    return ended(local, name) if wait else None


def ended(local, name):
    def describe():
        return local.client("sagemaker").describe_transform_job(TransformJobName=name)

    wait_for(lambda: "TransformEndTime" in describe())
    return describe()


def test_a_transform_gives_each_line_the_servers_answer(local, tiny):
    archive = tar_gz({path.name: path.read_bytes() for path in tiny.iterdir()})
    local.model("tiny", image="tailrace", data=local.put("s3://mine/model.tar.gz", archive))
    requests = [{"prompt": f"abc{index}", "max_tokens": 6, "temperature": 0} for index in range(40)]
    with Server(tiny) as server:
        expected = [server.post("/v1/completions", request)["choices"][0]["text"] for request in requests]
    lines = "".join(json.dumps(request) + "\r\n" for request in requests).encode() + b"\r\n"
    local.put("s3://mine/in/deep/a.jsonl", lines)
    local.put("s3://mine/packed.gz", gzip.compress(lines))

    def answers(uri):
        return [json.loads(line) for line in local.get(uri).splitlines()]

    assert transform(local, "single", "tiny", "s3://mine/in")["TransformJobStatus"] == "Completed"
    assert [it["choices"][0]["text"] for it in answers("s3://mine/single/deep/a.jsonl.out")] == expected
    several = {"BatchStrategy": "MultiRecord", "DataProcessing": {"JoinSource": "Input"}}
    transform(local, "several", "tiny", "s3://mine/packed.gz", TransformInput={"CompressionType": "Gzip"}, **several)
    joined = answers("s3://mine/several/packed.gz.out")
    assert [it.pop("SageMakerOutput")["choices"][0]["text"] for it in joined] == expected and joined == requests

    local.put("s3://mine/in/bad.jsonl", lines + b'{"prompt": "a", "top_p": 7}')
    failed = transform(local, "bad", "tiny", "s3://mine/in/", BatchStrategy="MultiRecord")
    assert failed["TransformJobStatus"] == "Failed" and "bad.jsonl" in failed["FailureReason"]
    assert "in record 41" in failed["FailureReason"]
    assert local.get("s3://mine/bad/deep/a.jsonl.out") and not local.get("s3://mine/bad/bad.jsonl.out")
    local.put("s3://mine/titled.jsonl", b"// exported today\n" + lines)
    for strategy in ("MultiRecord", "SingleRecord"):
        titled = transform(local, f"titled-{strategy}", "tiny", "s3://mine/titled.jsonl", BatchStrategy=strategy)
        assert "in record 1, the body is not valid JSON" in titled["FailureReason"]


def test_a_transform_tells_its_container_and_can_be_stopped_or_resumed(local):
    local.model("fake")
    local.model("uncompressed", data="s3://mine/folder/")
    slow, endless = local.put("s3://mine/slow", b'{"sleep": 1}'), local.put("s3://mine/endless", b'{"sleep": 99}')
    with refused("ValidationException", "ModelDataSource"):
        transform(local, "refused", "uncompressed", slow)
    transform(local, "resumed", "fake", slow, wait=False, Environment={"A": "1"}, MaxPayloadInMB=2)
    transform(local, "stopped", "fake", endless, wait=False)
    local.kill()
    local.start()
    local.client("sagemaker").stop_transform_job(TransformJobName="stopped")
    assert [ended(local, name)["TransformJobStatus"] for name in ("resumed", "stopped")] == ["Completed", "Stopped"]
    env = json.loads(local.get("s3://mine/resumed/slow.out"))["env"]
    assert (env["A"], env["SAGEMAKER_BATCH"], env["SAGEMAKER_MAX_PAYLOAD_IN_MB"]) == ("1", "true", "2")
    assert not list(local.state.glob("instances/*"))


def test_a_transform_that_is_stopped_as_it_starts_has_not_failed(local):
    local.model("fake")
    endless = local.put("s3://mine/endless", b'{"sleep": 99}')
    names = [f"job-{number}" for number in range(30)]
    for name in names:
        transform(local, name, "fake", endless, wait=False)
        local.client("sagemaker").stop_transform_job(TransformJobName=name)
    assert {ended(local, name)["TransformJobStatus"] for name in names} == {"Stopped"}
