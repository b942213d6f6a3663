"""The prices that `tailrace bench` and `tailrace report` put on a run."""

import numpy
import pytest
from bench_folder import bench
from cloud import Local
from harness import assert_fails, tailrace
from recorder import Recorder
from scripted_server import ScriptedServer


def test_the_local_sagemaker_says_what_it_saw_and_is_not_priced_as_an_instance(tmp_path):
    with Local(tmp_path) as local, Recorder(local, allows=["monitoring:GetMetricData"]) as aws:
        local.endpoint(
            "two",
            {"VariantName": "A"},
            {"VariantName": "B", "InitialInstanceCount": 2, "InstanceType": "ml.g5.2xlarge"},
        )
        flags = ["--variant", "B", "--duration", "2.5s", "--warmup", 0, "--no-stream", "--traffic", "1000000/s"]
        [run] = bench(tmp_path / "results", "sagemaker://two", *flags, env=aws.env)
        few = ["sagemaker://two", "--requests", 2, "--no-stream"]
        [claimed] = bench(tmp_path / "claimed", *few, "--instance-type", "ml.g5.2xlarge", env=aws.env)
        [priced] = bench(tmp_path / "priced", *few, "--hourly-price", 3.6, env=aws.env)
        missing = tailrace("bench", "sagemaker://absent", "--hourly-price", 1, "-o", tmp_path / "none", env=aws.env)
    for unpriced in (run, claimed):
        assert (unpriced["instance_type"], unpriced["cost"]["price"], unpriced["cost"]["run"]) == (None, None, None)
        assert any("stand-in" in warning for warning in unpriced["warnings"])
    assert "ml.g5" not in (tmp_path / "results/report.html").read_text()
    # Its instances are processes on one machine.
    assert priced["cost"]["run"] == pytest.approx(priced["seconds"] / 1e3)
    assert run["cost"]["instances_for_traffic"] == numpy.ceil(1e6 / run["requests_per_second"])
    metrics = run["endpoint_metrics"]
    assert metrics["Invocations"] == run["requests"] and 0 < metrics["ModelLatencyMs"] < run["latency_ms"]["mean"]
    assert "CPUUtilization" in metrics and "CPUUtilization" in (tmp_path / "results/report.html").read_text()
    assert_fails(missing, "sagemaker://absent", "not found")


def test_a_price_goes_only_on_the_instances_that_were_timed(tiny, tmp_path):
    short = ["--requests", 1, "--prompt-tokens", 8, "--output-tokens", 2]
    [here] = bench(tmp_path / "here", tiny, "--instance-type", "ml.inf2.xlarge", *short)
    assert (here["instance_type"], here["cost"]["price"]) == (None, None)
    with ScriptedServer() as server:
        folder, flags = tmp_path / "there", [server.url, "--requests", 4, "--resume"]
        bench(folder, *flags)
        [late] = bench(folder, *flags, "--instance-type", "ml.g5.2xlarge", "--instances", 2)
        moved = tailrace("bench", *flags, "--instance-type", "ml.c7i.xlarge", "-o", folder)
    assert (late["instance_type"], late["instances"]) == ("ml.g5.2xlarge", 2)
    assert late["cost"]["run"] == pytest.approx(1.515 / 3600 * late["seconds"] * 2)
    assert_fails(moved, "was measured on 2 x ml.g5.2xlarge")


@pytest.mark.parametrize(
    "prices,cause",
    [
        ('instance_based: {a: ""}', "`pricing.instance_based.a` is empty"),
        ("instance_based: {a: }", "`pricing.instance_based.a` is empty"),
        ('token_based: {m: {input-per-1k-tokens: "", output-per-1k-tokens: 1}}', "input-per-1k-tokens` is empty"),
        ("instance_based: {a: 1, A: 2}", "another price"),
        ("instance_based: {a: 1, a: 2}", "another price"),
        ("token_based: {}\n  instances: {a: 1}", "`pricing.instances` is neither"),
        ("instance_based: {a: 1}\nb: 2", "`b` is outside `pricing`"),
    ],
)
def test_no_price_is_dropped_or_taken_for_zero(tmp_path, prices, cause):
    (tmp_path / "prices.yml").write_text(f"pricing:\n  {prices}\n")
    with ScriptedServer() as server:
        assert_fails(tailrace("bench", server.url, "--pricing", tmp_path / "prices.yml", "-o", tmp_path), cause)


def test_host_it_or_rent_it(server, tmp_path):
    """Rented, a request costs $0.004. So $3.60 an hour pays from a quarter of a request a second on."""
    targets = [f"host={server.url}", "rent=bedrock://vendor.model-v1:0", "--prompt-tokens", 40, "--output-tokens", 4]
    prices = ["--hourly-price", 3.6, "--token-price", "0/1000", "--requests", 3]
    bench(tmp_path, *targets, *prices, env={"AWS_ENDPOINT_URL": server.url})
    for traffic, choice in [("0.2", "rent"), ("0.3", "host")]:
        assert f"Choose {choice} " in tailrace("report", tmp_path, "--traffic", traffic).stdout
