"""The metrics and logs of `tailrace local`, through boto3."""

import json
import os

import botocore.loaders
import botocore.session
import pytest
from cloud import Local, dimensions, refused, statistic, window
from harness import wait_for


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Local(tmp_path_factory.mktemp("local")) as local:
        yield local


def older_cloudwatch(url):
    """As botocore was before it spoke JSON to CloudWatch."""

    class Loader(botocore.loaders.Loader):
        def load_service_model(self, name, kind, api_version=None):
            model = super().load_service_model(name, kind, api_version)
            return (
                model | {"metadata": model["metadata"] | {"protocol": "query", "protocols": ["query"]}}
                if kind == "service-2"
                else model
            )

    session = botocore.session.get_session()
    session.register_component("data_loader", Loader())
    return session.create_client("cloudwatch", endpoint_url=url)


def test_metrics_and_logs(local):
    local.endpoint("watched", {"InitialInstanceCount": 2})
    for body in ['{"sleep": 0.2}', "{}", "{}"]:
        local.invoke("watched", body)
    for status in (400, 404, 500):
        with refused("ModelError"):
            local.invoke("watched", json.dumps({"status": status}))
    counts = {
        "Invocations": 6,
        "InvocationsPerInstance": 3,
        "Invocation4XXErrors": 2,
        "Invocation5XXErrors": 1,
        "InvocationModelErrors": 3,
    }
    for cloudwatch in (local.client("cloudwatch"), older_cloudwatch(local.url)):
        assert {metric: statistic(cloudwatch, "watched", metric) for metric in counts} == {
            key: [it] for key, it in counts.items()
        }
        latency = {"Namespace": "AWS/SageMaker", "MetricName": "ModelLatency", "Dimensions": dimensions("watched")}
        [point] = cloudwatch.get_metric_statistics(**window(**latency, Period=3600, ExtendedStatistics=["p99"]))[
            "Datapoints"
        ]
        assert point["Unit"] == "Microseconds" and point["ExtendedStatistics"]["p99"] > 198_000
        query = {"Id": "a", "MetricStat": {"Metric": latency, "Period": 3600, "Stat": "SampleCount"}}
        [result] = cloudwatch.get_metric_data(**window(MetricDataQueries=[query]))["MetricDataResults"]
        assert (result["Values"], result["Timestamps"]) == ([6], [point["Timestamp"]])
        assert latency in cloudwatch.list_metrics(Dimensions=dimensions("watched")[:1])["Metrics"]
        partial = window(**latency | {"Dimensions": dimensions("watched")[:1]}, Period=60, Statistics=["Sum"])
        assert cloudwatch.get_metric_statistics(**partial)["Datapoints"] == []
        with refused("InvalidParameterValue", "multiple of 60"):
            cloudwatch.get_metric_statistics(**partial | {"Period": 61})
    wait_for(lambda: statistic(cloudwatch, "watched", "CPUUtilization", "Maximum", "/aws/sagemaker/Endpoints"))
    [share] = statistic(cloudwatch, "watched", "MemoryUtilization", "Average", "/aws/sagemaker/Endpoints")
    assert 5e6 < share / 100 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 100e6

    logs, group = local.client("logs"), {"logGroupName": "/aws/sagemaker/Endpoints/watched"}
    streams = [it["logStreamName"] for it in logs.describe_log_streams(**group)["logStreams"]]
    assert len(streams) == 2 and all(name.startswith("AllTraffic/i-") for name in streams)
    first = logs.get_log_events(**group, logStreamName=streams[0], startFromHead=True)
    rest = logs.get_log_events(**group, logStreamName=streams[0], nextToken=first["nextForwardToken"])
    assert [it["message"] for it in first["events"]] == ["starting up"]
    assert (rest["events"], rest["nextForwardToken"]) == ([], first["nextForwardToken"])
    assert [len(logs.filter_log_events(**group, filterPattern=it)["events"]) for it in ('"starting up"', "down")] == [
        2,
        0,
    ]
    pages = list(logs.get_paginator("filter_log_events").paginate(**group, PaginationConfig={"PageSize": 1}))
    assert [(len(page["events"]), "nextToken" in page) for page in pages] == [(1, True), (1, True), (0, False)]
    with refused("ResourceNotFoundException"):
        logs.describe_log_streams(logGroupName="/aws/sagemaker/Endpoints/..")


def test_pages_of_long_logs_have_each_event_once_and_in_order(local):
    logs, group = local.client("logs"), {"logGroupName": "/aws/sagemaker/Endpoints/long"}
    (folder := local.state / "logs/long").mkdir(parents=True)
    events = []
    # Their times overlap, and several events share each.
    for stream, first, per_time in [("A", 1000, 2), ("B", 1400, 5)]:
        own = [(number, first + number // per_time, f"{stream} says {number}") for number in range(3000)]
        (folder / f"{stream}.i-0.1.jsonl").write_text("".join(json.dumps(event) + "\n" for event in own))
        events += [(time, stream, number, text) for number, time, text in own]
    events.sort()

    def texts(pages):
        return [event["message"] for page in pages for event in page]

    def followed(way, **asked):
        while True:
            page = logs.get_log_events(**group, logStreamName="A/i-0", limit=700, **asked)
            if page[way] == asked.get("nextToken"):
                return
            asked["nextToken"] = page[way]
            yield page["events"]

    for span in [{}, {"startTime": 1300, "endTime": 1900}]:
        within = [text for time, *_, text in events if span.get("startTime", 0) <= time <= span.get("endTime", time)]
        for pattern, size in [("", 701), ("77", 7)]:
            asked = group | span | {"filterPattern": pattern, "PaginationConfig": {"PageSize": size}}
            pages = [page["events"] for page in logs.get_paginator("filter_log_events").paginate(**asked)]
            assert texts(pages) == [text for text in within if pattern in text]
        of_one = [text for text in within if text.startswith("A")]
        assert texts(followed("nextForwardToken", startFromHead=True, **span)) == of_one
        assert texts(reversed(list(followed("nextBackwardToken", **span)))) == of_one
