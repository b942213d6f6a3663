"""Named keys, the log's levels, spans, and the metrics as Prometheus and the dashboard read them."""

import json
import math
import re
import signal
import subprocess
import threading
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import ROOT, Server, assert_fails, free_port, tailrace, wait_for
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from scripted_server import Script, ScriptedServer

ALICE, BOB, CAROL = "sk-alice-key", "sk-bob-key==", "sk-carol-key"
PROMPT = "0123456789" * 4
ASK = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached_tokens(server, key, **fields):
    return server.post("/v1/completions", ASK | fields, bearer(key))["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_key_has_its_own_prefix_cache_and_its_name_in_the_log(tiny, tmp_path):
    (tmp_path / "keys").write_text(f"alice={ALICE}\nbob={BOB}\n")
    flags = ["--api-keys", tmp_path / "keys", "--log-format", "json"]
    with Server(tiny, *flags) as server, Server(tiny) as far, Server(far.url, *flags) as gateway:
        for front in (server, gateway):
            assert [cached_tokens(front, key) for key in (ALICE, ALICE, BOB, BOB)] == [0, 32, 0, 32]
            assert [cached_tokens(front, key, cache_salt="s") for key in (ALICE, BOB, BOB)] == [0, 0, 32]
        signed = server.runtime(aws_access_key_id="alice", aws_secret_access_key=BOB)
        signed.invoke_endpoint(EndpointName="any", Body=json.dumps(ASK))
        server.call("GET", "/v1/models", None, bearer(CAROL))
        wait_for(lambda: len(server.records()) == 9)
        names = [record["key"] for record in server.records()]
        assert names == ["alice", "alice", "bob", "bob", "alice", "bob", "bob", "bob", None]
        assert "sk-" not in server.log


def test_an_endpoint_that_refuses_a_names_salt_is_asked_without_it(tmp_path):
    (tmp_path / "keys").write_text(f"alice={ALICE}")
    refusal = Script(status=400, text="Unrecognized request argument supplied: cache_salt")
    with (
        ScriptedServer(lambda number: Script() if number == 1 else refusal) as far,
        Server(far.url, "--api-keys", tmp_path / "keys") as gateway,
    ):
        for own, status in [({}, 200), ({"cache_salt": "s"}, 400)]:
            assert gateway.call("POST", "/v1/completions", {"prompt": "1"} | own, bearer(ALICE))[0] == status
        assert ["cache_salt" in seen["body"] for seen in far.seen] == [True, False, True]


def test_sighup_reads_the_keys_again_and_a_bad_file_changes_nothing(tiny, tmp_path):
    file = tmp_path / "keys"
    file.write_text(f"alice={ALICE}\nbob={BOB}\n")
    with Server(tiny, "--api-keys", file) as server:

        def after(text, logged):
            file.write_text(text)
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: logged in server.log)
            return [server.call("GET", "/v1/models", None, bearer(key))[0] for key in (ALICE, BOB, CAROL)]

        assert after(f"alice={ALICE}\ncarol={CAROL}", "again: 2 in all") == [200, 401, 200]
        assert after(f"alice={ALICE}\n{BOB}", "line 2 needs") == [200, 401, 200]
        assert after(f"User name,api_token\r\ncarol,{CAROL},", "again: 1 in all") == [401, 401, 200]
        assert after("# nobody", "again: 0 in all") == [401] * 3
        assert "sk-" not in server.log
    assert_fails(tailrace("serve", tiny, "--api-keys", file), "has no key")
    file.write_text(f"alice={ALICE}\nbob={BOB}\n")
    assert_fails(tailrace("serve", tiny, "--api-key-file", file), "--api-keys")


def test_the_log_has_levels(tiny):
    with Server(tiny, "--log-level", "debug", "--log-format", "json") as server:
        server.post("/v1/completions", ASK, {"X-Request-Id": "mine"})
        answer, request = wait_for(lambda: len(server.records()) == 2 and server.records())
        assert (answer["level"], answer["request_id"], answer["completion_tokens"]) == ("debug", "mine", 5)
        assert request["level"] == "info" and 0 < answer["queue_ms"] + answer["prefill_ms"] < request["ms"]
    with Server(f"http://127.0.0.1:{free_port()}", "--log-level", "warn", "--retries", 0, wait=False) as server:

        def is_ready():
            with suppress(ConnectionError):
                return server.call("GET", "/v1/models")[0] == 200

        wait_for(is_ready)
        assert server.call("POST", "/v1/completions", ASK)[0] == 503
        wait_for(lambda: "/v1/completions" in server.log)
        assert all('level="warn"' in line and "status=503" in line for line in server.log.splitlines())


class Collector(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.exports.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Length", 0)
        self.end_headers()


@contextmanager
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def exports_of(tiny, **variables):
    """What a server has sent by the time it has stopped, of one request with a parent and one that is refused."""
    with collector() as listener:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listener.server_port}"} | variables
        with Server(tiny, "--name", "tiny", env=env) as server:
            server.post(
                "/v1/completions", ASK, {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "X-Request-Id": "mine"}
            )
            server.post("/v1/completions", ASK | {"stop": [[PROMPT]]}, status=400)
            server.process.terminate()
            assert server.process.wait() == 0
        return listener.exports, server.log


def test_spans_go_to_a_collector_and_hold_no_prompt(tiny):
    [(path, headers, body)], _ = exports_of(tiny, OTEL_EXPORTER_OTLP_HEADERS="x-team=ml")
    assert (path, headers["x-team"]) == ("/v1/traces", "ml") and PROMPT[:10].encode() not in body
    [exported] = ExportTraceServiceRequest.FromString(body).resource_spans

    def attributes(owner):
        return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}

    queue, prefill, decode, request, refused = exported.scope_spans[0].spans
    assert attributes(exported.resource)["service.name"] == "tailrace"
    assert [span.name for span in (queue, prefill, decode, request)] == ["queue", "prefill", "decode", "request"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    assert {span.parent_span_id for span in (queue, prefill, decode)} == {request.span_id}
    times = [time for span in (queue, prefill, decode) for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert times == sorted(times) and times[0] == request.start_time_unix_nano
    assert attributes(request) == {
        "gen_ai.request.model": "tiny",
        "tailrace.request_id": "mine",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.output_tokens": 5,
    }
    assert attributes(refused)["error.type"] == "refused"

    assert exports_of(tiny, OTEL_SDK_DISABLED="true")[0] == []
    exports, log = exports_of(tiny, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert not exports and "set it to http/protobuf" in log


def test_the_docs_name_every_metric_and_preemptions_are_counted(tiny):
    table = (ROOT / "docs/api.md").read_text().split("## Metrics")[1].split("\n## ")[0]
    documented = {name for row in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(\w+)`", row)}
    # Each answer needs the whole cache, and lasts long enough for the other to begin on a busy machine.
    with Server(tiny, "--kv-cache", "1MiB") as server:
        context = json.loads(server.call("GET", "/info")[1])["max_total_tokens"]
        server.post("/v1/completions", ASK | {"prompt": ["1", "2"], "max_tokens": context - 1})
        families = list(text_string_to_metric_families(server.call("GET", "/metrics")[1]))
    names = {it.name.removeprefix("tailrace_") + ("_total" if it.type == "counter" else "") for it in families}
    values = {it.name.removeprefix("tailrace_"): it.value for family in families for it in family.samples}
    assert names == documented and values["preemptions_total"] >= 1
    assert values["queue_time_seconds_count"] == values["request_latency_seconds_count"] == 2
    assert (
        0
        < values["queue_time_seconds_sum"]
        < values["time_to_first_token_seconds_sum"]
        < values["request_latency_seconds_sum"]
    )


@contextmanager
def prometheus(folder, target):
    job = {"job_name": "tailrace", "authorization": {"credentials": ALICE}, "static_configs": [{"targets": [target]}]}
    (folder / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={folder}/config.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}") as reply,
        ):
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]

    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            yield query
        finally:
            process.kill()


def test_each_query_of_the_dashboard_finds_its_series_in_prometheus(tiny, tmp_path):
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    with Server(tiny, "--api-key", ALICE) as server, prometheus(tmp_path, f"127.0.0.1:{server.port}") as query:
        wait_for(lambda: query("tailrace_prompt_tokens_total") == [0])
        assert [cached_tokens(server, ALICE) for _ in range(4)] == [0, 32, 32, 32]
        wait_for(lambda: query("tailrace_prompt_tokens_total") == [160])
        found = {}
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                values = query(target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m"))
                assert values and all(map(math.isfinite, values)), target
                found[panel["title"]] = values
        assert math.isclose(found["Prefix cache hits"][0], 96 / 160, rel_tol=0.01)
        assert query(re.match(r"label_values\((\w+), model\)", dashboard["templating"]["list"][1]["query"])[1])
