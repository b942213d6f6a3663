"""A deployment that fails says why, and undoes its own work alone."""

import re

from deploying import SCALED, arguments, fail, scaling, succeed
from recorder import Recorder, error


def test_a_failure_says_why_and_leaves_nothing_that_bills(local, moto, artifacts):
    def command(*flags):
        return arguments(artifacts, "--image", "fake", *SCALED, *flags)

    dies, refuses = ("--env", "DIES_WITH=out of memory"), ("--env", "REFUSES=1")
    causes = {
        dies: "ping health check.*\n.*\n  starting up\n  out of memory",
        refuses: "test request.*500(.*\n)+  Traceback",
    }
    with Recorder(local, application_autoscaling=moto) as aws:
        for flags, cause in causes.items():
            assert re.search(cause, said := fail(aws, *command(*flags))) and "No endpoint is left" in said, said
            assert local.everything() == [[], [], []] and scaling(moto) == []
        for action in ["sagemaker:CreateEndpoint", "application-autoscaling:PutScalingPolicy"]:
            aws.before = lambda call, action=action: error("ResourceLimitExceeded") if call.action == action else None
            assert "ResourceLimitExceeded" in fail(aws, *command())
            assert local.everything() == [[], [], []]
        aws.before = lambda call: None

        succeed(aws, *command())
        before = local.everything(), scaling(moto)
        for flags, cause in causes.items():
            assert re.search(cause, said := fail(aws, *command(*flags))) and "as it did before" in said, said
            assert (local.everything(), scaling(moto)) == before
            assert b"hello" in local.invoke("demo", b'{"inputs": ""}')["Body"].read()
        succeed(aws, *arguments(artifacts, "--image", "fake"))
        assert scaling(moto) == [] and local.describe("demo")["ProductionVariants"][0]["CurrentInstanceCount"] == 1

        assert local.endpoint("failed", DIES_WITH="x")["EndpointStatus"] == "Failed"
        assert succeed(aws, *arguments(artifacts, "--image", "fake", name="failed"))["change"] == "created"


def test_a_failure_spares_what_this_run_did_not_make(local, artifacts):
    command = arguments(artifacts, "--image", "fake", name="theirs")
    with Recorder(local) as aws:
        aws.before = lambda call: (
            call.action == "sagemaker:CreateEndpoint" and local.endpoint("theirs", wait=False) or None
        )
        assert "created it meanwhile" in fail(aws, *command)
        assert local.everything() == [["theirs"]] * 3
        local.endpoint("failed", DIES_WITH="x")
        aws.before = lambda call: error("AccessDeniedException") if call.action == "sagemaker:CreateModel" else None
        fail(aws, *arguments(artifacts, "--image", "fake", name="failed"))
        assert local.everything() == [["failed", "theirs"]] * 3
