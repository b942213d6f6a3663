"""Whenever an endpoint may be left billing, the user is told a command that really ends it."""

import os
import re
import signal
import subprocess

import pytest
from deploying import arguments, fail
from harness import BINARY, environment, tailrace
from recorder import Recorder, error

DEPLOYER = "arn:aws:iam::123456789012:role/Deployer"
ELSEWHERE = ["--region", "eu-west-1", "--role-arn", DEPLOYER]
DELETE = f"tailrace delete demo --region eu-west-1 --role-arn {DEPLOYER}"


def test_the_hints_lead_to_the_same_account_and_region(local, artifacts, tmp_path):
    (tmp_path / "config").write_text("[profile team]\nregion = eu-west-1\n")
    shell = {"AWS_ENDPOINT_URL": local.url, "AWS_CONFIG_FILE": str(tmp_path / "config")}
    shell["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    (tmp_path / "tailrace").symlink_to(BINARY)
    # The profile and its region hold for this one command.
    once = {"AWS_PROFILE": "team", "AWS_REGION": None, "AWS_DEFAULT_REGION": None}
    deployed = tailrace(*arguments(artifacts, "--image", "fake", "--role-arn", DEPLOYER), env=shell | once)
    hints = dict(re.findall(r"^(Try|End): (.*)", deployed.stdout, re.M))
    assert hints.get("End") == f"AWS_PROFILE=team {DELETE}", deployed
    assert hints["Try"].endswith(" ".join(ELSEWHERE))
    assert "hello" in subprocess.check_output(hints["Try"], shell=True, env=environment(shell), text=True)
    subprocess.run(hints["End"], shell=True, env=environment(shell), check=True)
    assert local.everything() == [[], [], []]


def test_a_failed_update_and_a_failed_deletion_say_what_still_bills(local, artifacts):
    local.endpoint("demo")
    local.env = {"AWS_ENDPOINT_URL": local.url}
    assert f"`{DELETE}` ends that" in fail(
        local, *arguments(artifacts, "--image", "fake", "--env", "REFUSES=1", *ELSEWHERE)
    )
    with Recorder(local) as aws:
        aws.before = lambda call: error("AccessDeniedException") if call.action == "sagemaker:DeleteEndpoint" else None
        assert "goes on billing" in fail(aws, "delete", "demo")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_deployment_or_deletion_says_what_may_bill(local, artifacts, how):
    env = environment({"AWS_ENDPOINT_URL": local.url})
    for command in (arguments(artifacts, "--image", "fake", "--env", "NEVER_HEALTHY=1"), ["delete", "demo"]):
        with subprocess.Popen([BINARY, *command, *ELSEWHERE], env=env, stderr=subprocess.PIPE, text=True) as process:
            assert any("is Creating; waiting" in line for line in process.stderr)
            process.send_signal(how)
            notice = process.stderr.read()
        assert process.returncode == 1 and "and bill" in notice and f"`{DELETE}`" in notice, notice
