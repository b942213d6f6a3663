"""A benchmark's folder of results: it survives kills, rebuilds its report, and holds no secret."""

import base64
import json
import shutil
import signal
import subprocess

import pytest
from bench_folder import bench, records, rows
from harness import BINARY, ROOT, assert_fails, tailrace, wait_for
from scripted_server import Script, ScriptedServer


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
