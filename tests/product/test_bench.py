"""`tailrace bench` and `tailrace report`, against scripted times and against real models."""

import base64
import csv
import json
import shutil
import signal
import subprocess
from itertools import pairwise
from statistics import mean, median, stdev

import numpy
import pytest
from cloud import Local
from harness import BINARY, MODEL, ROOT, Server, assert_fails, free_port, tailrace, wait_for
from recorder import Recorder
from scripted_server import Script, ScriptedServer

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def bench(folder, *arguments, env=None):
    result = tailrace("bench", *arguments, "-o", folder, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "summary.json").read_text())["runs"]


def records(folder):
    return [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]


def stop_after(folder, requests):
    """Leaves the folder as a kill after so many requests would have."""
    kept, manifest = records(folder)[:requests], json.loads((folder / "runs.json").read_text())
    (folder / "requests.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    del manifest["runs"][kept[-1]["run"] + 1 :]
    manifest["runs"][-1]["is_finished"] = manifest["is_complete"] = False
    (folder / "runs.json").write_text(json.dumps(manifest))


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_times_are_the_scripts_and_chunks_are_not_tokens(tmp_path):
    with ScriptedServer(lambda _: Script(chunks_at=(0.4, 0.7, 0.9, 1.2), stated_tokens=9)) as server:
        [run] = bench(
            tmp_path, server.url, "--chat", "--concurrency", 5, "--requests", 10, "--warmup", 0, "--hourly-price", 3.6
        )
    sent = [seen["chunks"] for seen in server.seen]
    assert (run["requests"], run["errors"], run["output_tokens"]["total"], run["itl_ms"]["count"]) == (10, 0, 90, 30)
    assert run["ttft_ms"]["p50"] == pytest.approx(1e3 * median(times[0] for times in sent), rel=0.03)
    assert run["tpot_ms"]["p50"] == pytest.approx(1e3 * median((times[-1] - times[0]) / 8 for times in sent), rel=0.03)
    assert run["latency_ms"]["p50"] == pytest.approx(1e3 * median(times[-1] for times in sent), rel=0.03)

    stored = records(tmp_path)
    latencies, seconds = (
        [it["latency_ms"] for it in stored],
        max(it["start_s"] + it["latency_ms"] / 1e3 for it in stored),
    )
    assert [run["latency_ms"][f"p{it}"] for it in (50, 90, 95, 99)] == pytest.approx(
        numpy.percentile(latencies, [50, 90, 95, 99]), rel=1e-3
    )
    half = 2.262 * stdev(latencies) / 10**0.5
    assert run["latency_ms"]["ci95"]["mean"] == pytest.approx([mean(latencies) - half, mean(latencies) + half])
    assert (run["transactions_per_minute"], run["cost"]["per_10k_transactions"]) == pytest.approx(
        (600 / seconds, seconds)
    )
    [row] = rows(tmp_path / "summary.csv")
    assert float(row["ttft_ms_p50"]) == run["ttft_ms"]["p50"] and row["output_tokens_counted_by"] == "endpoint"


@pytest.mark.parametrize("has_running_count", [True, False])
def test_tokens_without_text_are_timed(tmp_path, has_running_count):
    def record(count):
        choice = {"delta": {"content": "" if count <= 8 else "a"}, "finish_reason": "length" if count == 11 else None}
        usage = {"prompt_tokens": 100, "completion_tokens": count}
        return {"choices": [choice], "usage": usage if has_running_count or count == 11 else None}

    script = Script(records=[(0.05 + 0.05 * count, record(count)) for count in range(1, 12)])
    with ScriptedServer(lambda _: script) as server:
        [run] = bench(tmp_path, server.url, "--chat", "--concurrency", 5, "--requests", 5, "--warmup", 0)
    sent = [seen["chunks"] for seen in server.seen]
    assert run["itl_ms"]["count"] == 50
    # The first text comes 400 ms after the first token.
    assert run["ttft_ms"]["p50"] == pytest.approx(1e3 * median(times[0] for times in sent), abs=50)
    assert run["tpot_ms"]["p50"] == pytest.approx(1e3 * median((times[-1] - times[0]) / 10 for times in sent), abs=5)


def test_200_is_not_success(tmp_path):
    endings = ["whole"] * 7 + ["error"] * 3 + ["cut"]

    def script(number):
        return Script(ending=endings[number], stated_tokens=5) if number < 11 else Script(status=429)

    with ScriptedServer(script) as server:
        [run] = bench(tmp_path, server.url, "--requests", 12, "--warmup", 0, "--output-tokens", 50)
    assert (run["requests"], run["errors"], run["latency_ms"]["count"], run["output_tokens"]["total"]) == (12, 5, 7, 35)
    assert sorted(run["errors_by_kind"].values()) == [1, 1, 3] and {"truncated", "http_429"} < set(
        run["errors_by_kind"]
    )
    assert len(server.seen) == 12 and any("not 50" in warning for warning in run["warnings"])
    assert run["cost"]["per_10k_transactions"] is None and rows(tmp_path / "summary.csv")[0]["cost_run"] == ""


def test_tokens_are_counted_by_the_endpoint_the_tokenizer_or_not_at_all(tmp_path):
    with ScriptedServer(lambda _: Script(text=" one two three", stated_tokens=None)) as server:
        [uncounted] = bench(tmp_path / "a", server.url, "--requests", 3)
        [counted] = bench(tmp_path / "b", server.url, "--requests", 3, "--tokenizer", MODEL, "--prompt-tokens", 33)
    assert (
        uncounted["output_tokens"]["total"]
        is uncounted["output_tokens_per_second"]
        is uncounted["tpot_ms"]["p50"]
        is None
    )
    assert (
        counted["output_tokens"] == {"total": 18, "mean": 6, "counted_by": "tokenizer"}
        and counted["prompt_tokens"]["total"] == 99
    )
    assert "counted by the tokenizer" in (tmp_path / "b/report.html").read_text()


def test_a_closed_loop_has_no_barrier(tmp_path):
    with ScriptedServer(lambda number: Script(chunks_at=(2 if number == 0 else 0.01,))) as server:
        bench(tmp_path, server.url, "--concurrency", 2, "--requests", 12, "--warmup", 0)
    spans = [(it["start_s"], it["start_s"] + it["latency_ms"] / 1e3) for it in records(tmp_path)]
    assert spans[-1][1] - spans[-1][0] > 2
    assert max(sum(start <= moment < end - 1e-5 for start, end in spans) for moment, _ in spans) == 2


def test_an_open_loop_is_poisson_and_waits_for_no_reply(tmp_path):
    with ScriptedServer(lambda _: Script(chunks_at=(0.01,)), capacity=1) as server:
        [run] = bench(
            tmp_path / "a", server.url, "--rate", 400, "--requests", 200, "--warmup", 0, "--slo", "latency=100ms"
        )
    starts = sorted(it["start_s"] for it in records(tmp_path / "a"))
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    assert mean(gaps) == pytest.approx(1 / 400, rel=0.05) and stdev(gaps) == pytest.approx(mean(gaps), rel=0.25)
    # The last has waited for all the others.
    assert run["latency_ms"]["max"] > 2000 - 1e3 * starts[-1] and run["rate"] == 400
    good = sum(it["latency_ms"] <= 100 for it in records(tmp_path / "a"))
    assert (
        run["goodput_per_second"] == pytest.approx(good / run["seconds"]) and "the queue kept growing" in run["misses"]
    )
    with ScriptedServer() as server:
        bench(tmp_path / "b", server.url, "--rate", 400, "--duration", "0.25s")
    assert 70 < len(timed := records(tmp_path / "b")) < 130 and max(it["start_s"] for it in timed) < 0.25


def test_a_server_that_sheds_load_fails_its_run_and_a_dead_one_the_benchmark(tmp_path):
    with ScriptedServer(lambda number: Script(status=400) if number < 22 else Script(chunks_at=(0.05,))) as server:
        runs = bench(tmp_path / "a", server.url, "--concurrency", "1,2", "--requests", 30, "--warmup", 0)
    assert [(run["errors"], run["is_finished"]) for run in runs] == [(22, True), (0, True)]
    with ScriptedServer(lambda _: Script(status=503)) as server:
        dead = tailrace("bench", server.url, "--duration", "1h", "-o", tmp_path / "b")
    assert dead.returncode == 1 and "in a row failed" in dead.stderr
    assert "did not end" in tailrace("report", tmp_path / "b", "--fail-on", "errors").stderr.splitlines()[-1]


def test_a_generator_that_falls_behind_says_so(tmp_path):
    with ScriptedServer() as server:
        [run] = bench(
            tmp_path, server.url, "--rate", 1e6, "--requests", 120, "--prompt-tokens", 5000, "--tokenizer", MODEL
        )
    assert any("load generator was the limit" in warning for warning in run["warnings"])
    assert all(it["latency_ms"] >= it["lag_ms"] for it in records(tmp_path))


def test_a_search_finds_the_highest_load_that_keeps_the_limit(tmp_path):
    with ScriptedServer(lambda _: Script(chunks_at=(0.5,)), capacity=5) as server:
        runs = bench(
            tmp_path, server.url, "--search", "--slo", "ttft=750ms", "--concurrency", 4, "--requests", 8, "--warmup", 0
        )
    assert [(run["concurrency"], run["is_within_budgets"]) for run in runs] == [
        (4, True),
        (8, False),
        (6, False),
        (5, True),
    ]
    assert "at 5 clients, the highest load" in json.loads((tmp_path / "summary.json").read_text())["verdict"]


def test_made_prompts_are_seeded_and_share_only_what_is_asked(tmp_path):
    def prompts(name, *flags):
        with ScriptedServer() as server:
            bench(tmp_path / name, server.url, "--requests", 10, "--concurrency", "1,2", "--prompt-tokens", 120, *flags)
        return server.prompts()

    first = prompts("a", "--seed", 5)
    assert sorted(first) == sorted(prompts("b", "--seed", 5)) and not set(first) & set(prompts("c", "--seed", 6))
    assert len({prompt.split()[0] for prompt in first}) == 21
    shared = prompts("d", "--shared-prefix", 50)
    assert [len({tuple(prompt.split()[:words]) for prompt in shared}) for words in (50, 51)] == [1, 21]


def test_made_prompts_are_new_for_each_folder_and_target_and_the_same_when_resumed(tmp_path):
    def prompts(name, *flags):
        server.seen.clear()
        bench(tmp_path / name, f"a={server.url}", f"b={server.url}/v1", "--requests", 5, "--warmup", 0, *flags)
        return server.prompts()

    with ScriptedServer() as server:
        first = prompts("first")
        assert len({*first, *prompts("second")}) == 20
        seed = json.loads((tmp_path / "first/summary.json").read_text())["seed"]
        assert prompts("again", "--seed", seed) == first
        stop_after(tmp_path / "first", requests=7)
        assert prompts("first", "--resume") == first[7:]
        with_seed = ["--requests", 5, "--warmup", 0, "--seed", 0, "--resume", "-o", tmp_path / "first"]
        assert_fails(tailrace("bench", f"a={server.url}", f"b={server.url}/v1", *with_seed), "another benchmark")


def test_repeats_of_a_datasets_rows_are_counted_and_shown(tmp_path):
    def repeats(prompts):
        return sum(prompt in prompts[:place] for place, prompt in enumerate(prompts))

    (tmp_path / "rows.csv").write_text("prompt\na\nb\na\nc\nd\ne\n")
    folder, flags = tmp_path / "results", ["--dataset", tmp_path / "rows.csv", "--requests", 4, "--concurrency", "1,2"]
    with ScriptedServer() as server:
        runs = bench(folder, server.url, *flags)
        # The warm-up took the last row.
        assert [run["repeats"] for run in runs] == [1, 3] and repeats(server.prompts()) == 4
        stop_after(folder, requests=3)
        assert [run["repeats"] for run in bench(folder, server.url, *flags, "--resume")] == [1, 3]
    shown = tailrace("report", folder)
    assert "Repeats" in shown.stdout and "prompts were repeats" in shown.stdout and "3 of 4 prompts" in shown.stderr
    assert [row["repeats"] for row in rows(folder / "summary.csv")] == ["1", "3"]


def test_a_dataset_may_come_through_a_pipe(tmp_path):
    with ScriptedServer() as server:
        command = [BINARY, "bench", server.url, "--dataset", "/dev/stdin", "--requests", "2", "--warmup", "0"]
        subprocess.run([*command, "-o", tmp_path], input=b'prompt\tid\n"a\t1\nb\t2\n', check=True)
    assert server.prompts() == ['"a', "b"]


def test_a_rows_own_settings_are_sent_and_the_rest_is_named(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c"},
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    dataset = [
        {"id": 1, "system": "s", "prompt": "a", "max_completion_tokens": 7},
        {"messages": history, "tools": tools, "temperature": 0.5, "stop": "x"},
        {"inputs": "c", "parameters": {"max_new_tokens": 9, "top_k": 3, "do_sample": True}},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, dataset)))
    with ScriptedServer() as server:
        flags = ["--dataset", tmp_path / "rows.jsonl", "--requests", 3, "--warmup", 0, "-o", tmp_path / "results"]
        result = tailrace("bench", server.url, *flags)
    assert result.returncode == 0 and "these fields are not sent: id\n" in result.stderr
    expected = [
        {"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}], "max_tokens": 7},
        {"messages": history, "tools": tools, "temperature": 0.5, "stop": ["x"]},
        {"prompt": "c", "max_tokens": 9, "top_k": 3, "temperature": 1},
    ]
    for seen, fields in zip(server.seen, expected, strict=True):
        assert {key: seen["body"].get(key) for key in fields} == fields


@pytest.mark.parametrize(
    "route,flags", [("", []), ("", ["--chat"]), ("/generate", ["--tokenizer", MODEL]), ("", ["--no-stream"])]
)
def test_a_real_model_gets_and_gives_exact_lengths(server, tmp_path, route, flags):
    [run] = bench(
        tmp_path,
        server.url + route,
        "--prompt-tokens",
        70,
        "--output-tokens",
        24,
        "--requests",
        4,
        "--concurrency",
        4,
        *flags,
    )
    assert {(it["prompt_tokens"], it["output_tokens"]) for it in records(tmp_path)} == {(70, 24)}
    assert (run["ttft_ms"]["count"], run["errors"]) == (0 if "--no-stream" in flags else 4, 0)


def test_models_in_this_process_a_classifier_and_a_dataset_in_buckets(tmp_path):
    dataset = tmp_path / "prompts.csv"
    dataset.write_text("id;Prompt\n1;Hello there\n2;" + "A long one. " * 10 + "\n", encoding="utf-8-sig")
    flags = ["--dataset", dataset, "--buckets", "1-10,10-100,100-200", "--max-tokens", 3, "--requests", 2]
    runs = bench(tmp_path / "a", f"writer={MODEL}", f"judge={CLASSIFIER}", *flags)
    assert [(run["name"], run["workload"], run["errors"]) for run in runs] == [
        (name, f"{it} tokens", 0) for name in ("writer", "judge") for it in ("1-10", "10-100")
    ]
    assert [run["prompt_tokens"]["mean"] for run in runs[:2]] == [2, 41]
    with Server(CLASSIFIER) as server:
        [run] = bench(
            tmp_path / "b", f"{server.url}/invocations", "--dialect", "labels", "--dataset", dataset, "--requests", 2
        )
    assert run["errors"] == 0 and records(tmp_path / "b")[0]["text"] == "POSITIVE"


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


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_loses_nothing_and_goes_on(tmp_path, how):
    with ScriptedServer(lambda number: Script(chunks_at=(1000 if number in (13, 14) else 0,))) as server:
        flags = [server.url, "--concurrency", "1,2,3", "--requests", "10", "--warmup", "0"]
        process = subprocess.Popen(
            [BINARY, "bench", *flags, "-o", tmp_path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(lambda: len(server.seen) == 15 and (tmp_path / "requests.jsonl").read_text().count("\n") == 13)
        assert_fails(tailrace("bench", *flags, "-o", tmp_path, "--resume"), "another `tailrace bench`")
        process.send_signal(how)
        assert process.wait() != 0
        before = records(tmp_path)
        with (tmp_path / "requests.jsonl").open("a") as file:
            file.write('{"run": 1, "numb')
        partial = json.loads(tailrace("report", tmp_path, "--json").stdout)["runs"]
        assert [(run["requests"], run["is_finished"]) for run in partial] == [(10, True), (3, False)]
        assert json.loads((tmp_path / "summary.json").read_text())["is_complete"] is False
        assert_fails(tailrace("bench", *flags, "-o", tmp_path), "--resume")
        assert_fails(tailrace("bench", *flags, "--region", "eu-west-1", "-o", tmp_path, "--resume"), "another bench")
        assert_fails(tailrace("bench", *flags, "--seed", 9, "-o", tmp_path, "--resume"), "another benchmark")
        assert [run["requests"] for run in bench(tmp_path, *flags, "--resume")] == [10] * 3
        assert records(tmp_path)[:13] == before and len(server.seen) == 32
        assert sorted(it["number"] for it in records(tmp_path)) == list(range(30))


def test_a_benchmark_is_resumed_only_with_the_same_rows(tmp_path):
    def row(role="user", max_tokens=5):
        return {"messages": [{"role": role, "content": "a"}], "max_tokens": max_tokens}

    def resume(row):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        flags = ["--dataset", tmp_path / "rows.jsonl", "--requests", 1, "--warmup", 0, "--resume"]
        return tailrace("bench", server.url, *flags, "-o", tmp_path / "results")

    with ScriptedServer() as server:
        assert resume(row()).returncode == 0
        for other in (row(max_tokens=6), row(role="system"), {"prompt": "a", "max_tokens": 5}):
            assert_fails(resume(other), "another benchmark")
        assert resume(row() | {"id": "unsent"}).returncode == 0 and len(server.seen) == 1


def test_kills_while_a_file_is_written_leave_nothing_behind(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/results-1", tmp_path / "results")
    # The kernel ends a process whose file grows past the limit.
    limited = ["sh", "-c", 'ulimit -c 0; ulimit -f 1; exec "$@"', "sh", BINARY, "report", folder]
    for _ in range(2):
        assert subprocess.run(limited, capture_output=True).returncode == -signal.SIGXFSZ
        assert len(list(folder.iterdir())) == 3 and not (folder / "summary.json").exists()
    assert tailrace("report", folder).returncode == 0
    whole = {"requests.jsonl", "runs.json", "summary.json", "summary.csv", "report.html"}
    assert {path.name for path in folder.iterdir()} == whole


def test_a_report_is_rebuilt_compared_and_checked(tmp_path):
    for name, seconds in (("old", 0.02), ("new", 0.3)):
        with ScriptedServer(lambda _, seconds=seconds: Script(chunks_at=(seconds,))) as server:
            bench(tmp_path / name, server.url, "--requests", 4, "--concurrency", 4, "--token-price", "3/15")
    derived = {name: (tmp_path / "new" / name).read_bytes() for name in ("summary.json", "summary.csv", "report.html")}
    for name in derived:
        (tmp_path / "new" / name).unlink()

    def report(*arguments):
        return tailrace("report", *arguments, cwd=tmp_path)

    assert "$3.30 for 10,000 requests" in report("new").stdout
    assert {name: (tmp_path / "new" / name).read_bytes() for name in derived} == derived
    assert report("new", "old", "--fail-on", "regression").returncode == 0
    slower = report("old", "new", "--fail-on", "regression=50%")
    assert slower.returncode == 1 and "median latency went from" in slower.stderr
    assert [row["name"][:4] for row in rows(tmp_path / "comparison/summary.csv")] == ["old:", "new:"]
    assert [
        report("new", "--slo", slo, "--fail-on", "budget,errors").returncode
        for slo in ("latency=9s", "latency=0.2s", "cost=3")
    ] == [0, 1, 1]
    assert_fails(report(tmp_path), "has no runs.json")


def test_a_dead_endpoint_fails_at_once_and_bad_input_sends_nothing(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"question": "b"}\n')
    (tmp_path / "prices.yml").write_text("pricing:\n  instance_based:\n    a: 1\n    b: cheap\n")
    with ScriptedServer() as server:
        for flags, causes in [
            (["--dataset", tmp_path / "bad.jsonl"], ["bad.jsonl:2:", "`prompt`"]),
            (["--pricing", tmp_path / "prices.yml"], ["prices.yml:4:", "`pricing.instance_based.b`"]),
            (["--hourly-price", "1,2"], ["2 values for 1 targets"]),
            (["--search"], ["--slo"]),
            (["--fail-on", "regression"], ["--baseline"]),
            (["--fail-on", "budget"], ["--slo"]),
            ([tmp_path / "absent"], ["neither a folder"]),
        ]:
            assert_fails(tailrace("bench", server.url, *flags, "-o", tmp_path / "results"), *causes)
        assert server.seen == []
        dead = f"http://127.0.0.1:{free_port()}"
        assert_fails(tailrace("bench", server.url, dead, "-o", tmp_path / "results"), f"cannot reach {dead}", "refused")
        assert len(server.seen) == 1
    endless = tailrace("bench", dead, "--warmup", 0, "--duration", "1h", "-o", tmp_path / "results")
    assert endless.returncode == 1 and "in a row failed: cannot reach" in endless.stderr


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


@pytest.mark.parametrize("password", ["SECRET%40%C3%A9%26word", "SEC"])
def test_a_password_is_not_stored_in_any_form_that_the_endpoint_echoes(tmp_path, password):
    scripts = [Script(echoes=True), Script(status=500, echoes=True), Script(ending="error", echoes=True)]
    with ScriptedServer(scripts.__getitem__) as server:
        target = server.url.replace("//", f"//user:{password}@") + "/v1?key=SECRET%2Bkey"
        result = tailrace("bench", target, "--requests", 3, "--warmup", 0, "-o", tmp_path)
    assert all("(hidden)" in record.get("message", record["text"]) for record in records(tmp_path))
    written = result.stdout + result.stderr + "".join(path.read_text() for path in tmp_path.iterdir())
    assert "SEC" not in written and base64.b64encode(b"user:S").decode() not in written


def test_credentials_never_reach_the_results(tmp_path):
    secrets = ["pass-in-url", "key-in-query==", "key-in-flag"]

    def script(number):
        return Script(text=" ".join(secrets), status=500 if number % 2 else 200)

    with ScriptedServer(script) as server:
        target = server.url.replace("//", "//user:pass-in-url@") + "/v1?token=key-in-query=="
        result = tailrace("bench", target, "--remote-key", "key-in-flag", "--requests", 4, "-o", tmp_path)
    written = result.stdout + result.stderr + "".join(path.read_text() for path in tmp_path.iterdir())
    assert "(hidden)" in written and not any(secret in written for secret in secrets)


def test_results_of_format_version_1_open_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/results-1", tmp_path / "results")
    runs, stored = json.loads(tailrace("report", folder, "--json").stdout)["runs"], records(folder)
    assert [(run["concurrency"], run["requests"], run["errors"]) for run in runs] == [(1, 3, 1), (2, 3, 1)]
    assert (
        runs[0]["ttft_ms"]["max"] == max(it["ttft_ms"] or 0 for it in stored[:3])
        and runs[1]["cost"]["price"]["hourly"] == 1.515
    )
    (folder / "runs.json").write_text('{"version": 2}')
    assert_fails(tailrace("report", folder), "upgrade")


def test_host_it_or_rent_it(server, tmp_path):
    """Rented, a request costs $0.004. So $3.60 an hour pays from a quarter of a request a second on."""
    targets = [f"host={server.url}", "rent=bedrock://vendor.model-v1:0", "--prompt-tokens", 40, "--output-tokens", 4]
    prices = ["--hourly-price", 3.6, "--token-price", "0/1000", "--requests", 3]
    bench(tmp_path, *targets, *prices, env={"AWS_ENDPOINT_URL": server.url})
    for traffic, choice in [("0.2", "rent"), ("0.3", "host")]:
        assert f"Choose {choice} " in tailrace("report", tmp_path, "--traffic", traffic).stdout
