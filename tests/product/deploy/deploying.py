"""Runs `deploy`, `endpoints` and `delete`, and looks at what they have left."""

import json
import shutil
import urllib.request

from cloud import ROLE
from harness import ROOT, tailrace

TINY = ROOT / "crates/model/tests/compiled-1/exact"
BUCKET = "sagemaker-us-east-1-123456789012"
# Neither stand-in runs the image, and a small program is packed sooner.
UNRUN = ["--binary", shutil.which("true"), "--no-verify"]
SCALED = ["--min-instances", 2, "--max-instances", 5]


def arguments(model, *flags, name="demo", instance="ml.m5.large"):
    return ["deploy", model, "--name", name, "--instance-type", instance, "--role", ROLE, *flags]


def succeed(aws, *arguments, env=None):
    result = tailrace(*arguments, "--json", env=aws.env | (env or {}))
    assert result.returncode == 0, (result.stderr, aws.faults)
    return json.loads(result.stdout)


def fail(aws, *arguments):
    result = tailrace(*arguments, env=aws.env)
    assert result.returncode == 1 and "error: " in result.stderr, result
    return result.stderr


def reset(moto):
    urllib.request.urlopen(f"{moto.url}/moto-api/reset", b"").close()
    return moto


def scaling(moto):
    client = moto.client("application-autoscaling")
    targets = client.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    policies = client.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
    scaled = {policy["ResourceId"] for policy in policies}
    return [(it["ResourceId"], it["MinCapacity"], it["MaxCapacity"]) for it in targets if it["ResourceId"] in scaled]


def assert_is_uploaded(cloud, uri, folder):
    s3, prefix = cloud.client("s3"), uri.removeprefix(f"s3://{BUCKET}/")
    keys = [it["Key"] for it in s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]]
    stored = {key.removeprefix(prefix): s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}
    assert stored == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=BUCKET)
