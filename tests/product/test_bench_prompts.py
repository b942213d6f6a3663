"""What `tailrace bench` sends: the prompts that it makes, and the rows of a dataset."""

import json
import subprocess

from bench_folder import bench, rows, stop_after
from harness import BINARY, assert_fails, tailrace
from scripted_server import ScriptedServer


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
