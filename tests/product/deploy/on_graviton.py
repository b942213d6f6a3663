"""From the release's arm64 archive to an image that answers under emulation. scripts/test-arm makes the archive."""

import base64
import io
import json
import tarfile
import urllib.request
from collections import defaultdict

from cloud import Service
from deploying import BUCKET, arguments, succeed
from harness import ROOT, Server, wait_for
from recorder import Recorder
from tuned import PROMPT

ASK = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}


def pushed_blobs(calls):
    """By digest, from the parts that ECR was sent."""
    parts = defaultdict(bytes)
    for call in calls:
        parts[call.input.get("uploadId")] += base64.b64decode(call.input.get("layerPartBlob", ""))
    done = [call.input for call in calls if call.action == "ecr:CompleteLayerUpload"]
    return {upload["layerDigests"][0]: parts[upload["uploadId"]] for upload in done}


def test_the_image_for_graviton_gives_the_same_bits(local, moto, tiny, tmp_path):
    command = arguments(tiny, "--binary", ROOT / "target/arm/release.tar.gz", "--no-verify", instance="ml.c7g.large")
    with Recorder(local, ecr=moto) as aws:
        prefix = succeed(aws, *command)["model_data"].removeprefix(f"s3://{BUCKET}/")
        calls = aws.changes()
    [manifest] = [json.loads(call.input["imageManifest"]) for call in calls if call.action == "ecr:PutImage"]
    blobs, root = pushed_blobs(calls), tmp_path / "root"
    for layer in manifest["layers"]:
        with tarfile.open(fileobj=io.BytesIO(blobs[layer["digest"]])) as archive:
            archive.extractall(root)
    for key in (it["Key"] for it in local.client("s3").list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]):
        (root / "opt/ml/model" / key.removeprefix(prefix)).write_bytes(local.get(f"s3://{BUCKET}/{key}"))
    config = json.loads(blobs[manifest["config"]["digest"]])
    assert config["architecture"] == "arm64"

    # The emulator looks for each absolute path in the root first, and this machine has no Arm libraries at those paths.
    [loader, *rest] = config["config"]["Entrypoint"] + config["config"]["Cmd"]
    with Service(tmp_path / "log") as container, Server(tiny) as on_this_machine:
        variables = dict(it.split("=", 1) for it in config["config"]["Env"])
        variables |= {"SAGEMAKER_BIND_TO_PORT": str(container.port), "TAILRACE_HOST": "127.0.0.1"}
        # The emulator leaves the root out of `statx`, and so would not find /opt/ml/model.
        variables["TAILRACE_MODEL"] = f"{root}/opt/ml/model"
        container.launch("qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, f"{root}{loader}", *rest, env=variables)
        wait_for(lambda: "Try: " in container.log or container.process.poll() is not None, seconds=120)
        assert "neon" in container.log, container.log
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{container.url}/invocations", json.dumps(ASK).encode(), headers)
        assert (
            json.load(urllib.request.urlopen(request))["choices"]
            == on_this_machine.post("/invocations", ASK)["choices"]
        )
