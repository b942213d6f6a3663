"""The load that `tailrace bench` offers and the times that it takes, against scripts and against real models."""

import json
from itertools import pairwise
from statistics import mean, median, stdev

import numpy
import pytest
from bench_folder import bench, records, rows
from harness import MODEL, Server, assert_fails, free_port, tailrace
from scripted_server import Script, ScriptedServer

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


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
