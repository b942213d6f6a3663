"""Files and batches, through the openai package, and `tailrace batch`."""

import json
import re
import shutil
import signal
import subprocess
import threading

import openai
import pytest
from harness import BINARY, Server, assert_fails, tailrace, wait_for
from openai.types import Batch, FileObject
from scripted_server import Script, ScriptedServer
from tuned import ADAPTER

URL = "/v1/completions"
ALICE, BOB = "sk-alice-key", "sk-bob-key"


def line(index, tokens=5, **changes):
    body = {"prompt": f"{index:04}", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return json.dumps({"custom_id": f"r{index}", "method": "POST", "url": URL, "body": body} | changes)


def lines(count, tokens=5):
    return "".join(f"{line(index, tokens)}\n" for index in range(count)).encode()


def submit(client, content, **options):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, **{"endpoint": URL, "completion_window": "24h"} | options)


def until(client, batch, condition):
    return wait_for(lambda: condition(now := client.batches.retrieve(batch.id)) and now)


def ended(client, batch):
    return until(client, batch, lambda it: it.status in ("completed", "failed", "cancelled", "expired"))


def read(client, file_id):
    return [json.loads(it) for it in client.files.content(file_id).text.splitlines()] if file_id else []


def texts(records):
    return {it["custom_id"]: it["response"]["body"]["choices"][0]["text"] for it in records if not it["error"]}


def live_texts(server, content):
    asked = [json.loads(it) for it in content.splitlines()]
    return {it["custom_id"]: server.post(URL, it["body"])["choices"][0]["text"] for it in asked}


MIXED = [
    line(0),
    "",
    '{"custom_id": "cut',
    line(1, body={"prompt": "1", "temperature": -1}),
    line(0, tokens=6),
    line(2, url="/v1/embeddings"),
    line(3, custom_id=None),
    line(4, body={"prompt": "0004", "max_tokens": 5, "temperature": 0, "ignore_eos": True, "stream": True}),
]
CAUSES = {3: "not a request in JSON", 4: "`temperature`", 5: "that of line 1", 7: "`custom_id`"}


def assert_names_the_bad_lines(records, causes):
    messages = {it["error"]["line"]: it["error"]["message"] for it in records if it["error"]}
    assert messages.keys() == causes.keys()
    assert all(messages[at].startswith(f"line {at}: ") and cause in messages[at] for at, cause in causes.items()), (
        messages
    )


def test_a_batch_gets_the_answers_of_live_requests_and_a_bad_line_fails_alone(tiny, tmp_path):
    with Server(tiny, env={"XDG_STATE_HOME": str(tmp_path)}) as server:
        client = server.openai()
        assert not list(tmp_path.iterdir())
        batch = ended(client, submit(client, "\r\n".join(MIXED).encode("utf-16"), metadata={"run": "7"}))
        assert (batch.status, batch.metadata) == ("completed", {"run": "7"})
        assert batch.request_counts.model_dump() == {"total": 7, "completed": 2, "failed": 5}
        assert (batch.usage.input_tokens, batch.usage.output_tokens) == (8, 10)
        assert texts(read(client, batch.output_file_id)) == live_texts(server, f"{line(0)}\n{line(4)}")
        assert_names_the_bad_lines(read(client, batch.error_file_id), CAUSES | {6: "the batch's, /v1/completions"})

        Batch.model_validate(json.loads(server.call("GET", f"/v1/batches/{batch.id}")[1]))
        listed = [FileObject.model_validate(it) for it in json.loads(server.call("GET", "/v1/files")[1])["data"]]
        assert [file.purpose for file in listed] == ["batch_output", "batch_output", "batch"]
        assert [file.id for file in client.files.list(limit=1, order="asc")] == [file.id for file in reversed(listed)]
        assert client.files.delete(batch.output_file_id).deleted
        with pytest.raises(openai.NotFoundError):
            client.files.content(batch.output_file_id)

        pretty = ended(client, submit(client, json.dumps([json.loads(line(0))], indent=2).encode()))
        assert pretty.status == "failed" and "JSON Lines" in pretty.errors.data[0].message
        assert [it.id for it in client.batches.list(limit=1)] == [pretty.id, batch.id]
        for options, cause in [({"endpoint": "/v1/videos"}, "/v1/embeddings"), ({"completion_window": "1y"}, "24h")]:
            with pytest.raises(openai.BadRequestError, match=cause):
                submit(client, lines(1), **options)
        with pytest.raises(openai.BadRequestError, match="`purpose`"):
            client.files.create(file=b"a", purpose="fine-tune")
        assert server.refusal("/v1/files", {"purpose": "batch"}) == (
            400,
            "send a multipart form with a `file` and the `purpose` batch",
        )
        [folder] = (tmp_path / "tailrace/batches").iterdir()
        assert folder.stat().st_mode & 0o077 == 0 and not list((folder / "partial").iterdir())


def test_a_batch_outlives_kills_with_no_line_lost_or_answered_twice(tiny, tmp_path):
    content, batch, seen = lines(400, tokens=60), None, 0
    for ending in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT]:
        with Server(tiny, "--batch-dir", tmp_path, "--max-batch", 2, "--threads", 1) as server:
            client = server.openai()
            if batch is None:
                batch = submit(client, content)
                client.files.delete(batch.input_file_id)
            now = until(client, batch, lambda it, seen=seen: it.request_counts.completed > seen + 5)
            assert now.status == "in_progress"
            seen = now.request_counts.completed
            server.process.send_signal(ending)
            server.process.wait()
    # Another model must not finish it.
    with Server(shutil.copytree(tiny, tmp_path.with_name("other-model")), "--batch-dir", tmp_path) as other:
        wait_for(lambda: "waits, since it was made for other models" in other.log)
    with Server(tiny, "--batch-dir", tmp_path, "--weights", "int8") as other:
        wait_for(lambda: "waits, since it was made for other models" in other.log)
    with Server(tiny, "--batch-dir", tmp_path) as server:
        batch = ended(server.openai(), batch)
        records = read(server.openai(), batch.output_file_id)
        assert (batch.status, batch.error_file_id, len(records)) == ("completed", None, 400)
        assert texts(records) == live_texts(server, content)


def test_the_base_never_answers_for_an_adapter_that_a_restart_has_lost(tiny, tmp_path):
    content = "\n".join(
        line(index, body={"model": "tuned", "prompt": "1", "max_tokens": 9000, "ignore_eos": True})
        for index in range(9)
    )
    with Server(tiny, "--batch-dir", tmp_path, "--adapter", f"tuned={ADAPTER}", "--max-batch", 1) as server:
        batch = submit(server.openai(), content.encode())
        server.process.kill()
    with Server(tiny, "--batch-dir", tmp_path) as server:
        wait_for(lambda: "needs the adapter `tuned`" in server.log)
        assert server.openai().batches.retrieve(batch.id).request_counts.failed == 0


def test_a_gateway_sends_one_line_at_a_time_beside_a_live_request_and_none_of_a_revoked_key(tmp_path):
    (keys := tmp_path / "keys").write_text(f"alice={ALICE}\nbob={BOB}\n")
    with (
        ScriptedServer(lambda _: Script(chunks_at=(0, 600))) as far,
        Server(far.url, "--batch-dir", tmp_path / "batches", "--api-keys", keys) as gateway,
    ):

        def running():
            return json.loads(gateway.call("GET", "/health")[1])["running"]

        with gateway.openai(BOB).completions.create(model="m", prompt="live", stream=True):
            submit(gateway.openai(ALICE), lines(50))
            wait_for(lambda: running() > 1)
            keys.write_text(f"bob={BOB}\n")
            gateway.process.send_signal(signal.SIGHUP)
            wait_for(lambda: running() == 1)
        assert far.prompts() == ["live", "0000"]


def test_a_batch_is_its_keys_alone_and_can_be_cancelled(tiny, tmp_path):
    (tmp_path / "keys").write_text(f"alice={ALICE}\nbob={BOB}\n")
    with Server(
        tiny, "--api-keys", tmp_path / "keys", "--batch-dir", tmp_path / "batches", "--max-batch", 2, "--max-queue", 0
    ) as server:
        alice, bob = server.openai(ALICE), server.openai(BOB)
        # The file is larger than any other body may be.
        padded = [line(index, tokens=9000, padding="a" * 8000) for index in range(1000)]
        batch, queued = submit(alice, "\n".join(padded).encode()), submit(alice, lines(3))
        until(alice, batch, lambda it: it.status == "in_progress")
        assert not list(bob.batches.list()) and not list(bob.files.list())
        for attempt in [
            lambda: bob.batches.retrieve(batch.id),
            lambda: bob.batches.cancel(batch.id),
            lambda: bob.files.retrieve(batch.input_file_id),
            lambda: bob.files.content(batch.input_file_id),
            lambda: bob.files.delete(batch.input_file_id),
            lambda: bob.batches.create(input_file_id=batch.input_file_id, endpoint=URL, completion_window="24h"),
        ]:
            with pytest.raises(openai.NotFoundError):
                attempt()
        # It has every place, and yet neither a live request nor another key's batch has to wait for it.
        assert alice.completions.create(model="m", prompt="1", max_tokens=3).choices
        assert ended(bob, submit(bob, lines(3))).status == "completed"

        assert alice.batches.cancel(batch.id).status == "cancelling"
        batch = ended(alice, batch)
        answered, left = read(alice, batch.output_file_id), read(alice, batch.error_file_id)
        assert batch.status == "cancelled" and {it["error"]["code"] for it in left} == {"batch_cancelled"}
        assert sorted(it["custom_id"] for it in answered + left) == sorted(f"r{index}" for index in range(1000))
        assert ended(alice, queued).status == "completed"


def test_the_folder_has_a_size_an_expiry_and_a_format(tiny, tmp_path):
    folder = tmp_path / "batches"
    with Server(tiny, "--batch-dir", folder, "--batch-dir-size", "140KiB") as server:
        client = server.openai()
        with pytest.raises(openai.APIStatusError, match="413.*--batch-dir-size"):
            client.files.create(file=b"a" * 200_000, purpose="batch")
        brief = client.files.create(
            file=b"a" * 80_000, purpose="batch", expires_after={"anchor": "created_at", "seconds": 1}
        )
        assert brief.expires_at == brief.created_at + 1
        wait_for(lambda: not list(client.files.list()) and not list((folder / "contents").iterdir()))

        batch = ended(client, submit(client, lines(200)))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_limit")
        assert len(read(client, batch.output_file_id)) == batch.request_counts.completed > 0
        with (
            Server(tiny, "--batch-dir", folder) as second,
            pytest.raises(openai.APIStatusError, match="another server"),
        ):
            second.openai().files.list()
    (folder / "tailrace-batches.json").write_text('{"format": 2}')
    assert_fails(tailrace("serve", tiny, "--batch-dir", folder), "format 2", "upgrade")
    assert_fails(tailrace("serve", tiny, "--batch-dir", tmp_path), "has other files")
    with Server(tiny, "--batch-dir", "off") as server, pytest.raises(openai.NotFoundError, match="--batch-dir"):
        server.openai().files.create(file=b"a", purpose="batch")


def results(path):
    return [json.loads(it) for it in path.read_text().splitlines()]


def test_the_command_answers_in_order_and_tries_only_failed_lines_again(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\ufeff" + "\n".join(MIXED))
    first = tailrace("batch", tiny, source, "-o", output)
    assert first.returncode == 1 and "Answered 2 of 7" in first.stdout and "warning: line 3: " in first.stderr
    before = results(output)
    assert [it["custom_id"] for it in before] == ["r0", None, "r1", "r0", "r2", None, "r4"]
    assert_names_the_bad_lines(before, CAUSES | {6: "`input`"})

    source.write_text("\n".join([line(9, tokens=40), MIXED[0], line(1), MIXED[-1]]))
    summary = json.loads(tailrace("batch", tiny, source, "-o", output, "--json").stdout)
    assert (summary["completed"], summary["resumed"], summary["completion_tokens"]) == (4, 2, 45)
    after = results(output)
    assert [after[1], after[3]] == [before[0], before[-1]]
    with Server(tiny) as server:
        assert texts(after[:3]) == live_texts(server, "\n".join([line(9, tokens=40), line(0), line(1)]))

    kept = output.read_bytes()
    assert_fails(tailrace("batch", tiny, source, "-o", output, "--weights", "int8"), "another model")
    assert_fails(tailrace("batch", tiny, source, "-o", source), "no result of a batch")
    assert_fails(tailrace("batch", tiny, tmp_path / "absent", "-o", output), "absent", "No such file")
    assert output.read_bytes() == kept and source.read_text().count("\n") == 3


def test_the_command_resumes_after_a_kill_and_after_an_outage(tmp_path):
    source, output, may_go_on = tmp_path / "in.jsonl", tmp_path / "out.jsonl", threading.Event()
    source.write_bytes(lines(60))

    def script(number):
        if number < 20:
            return Script()
        if not may_go_on.is_set():
            return Script(chunks_at=(600,))
        return Script(status=503) if number < 50 else Script()

    with ScriptedServer(script) as server:
        command = ["batch", server.url, source, "-o", output, "--retries", 0]
        with subprocess.Popen([BINARY, *map(str, command)], stderr=subprocess.DEVNULL) as running:
            wait_for(lambda: len(server.seen) == 20 + 16)
            assert_fails(tailrace(*command), "another process")
            running.kill()
        answered = {f"{int(it['custom_id'][1:]):04}" for it in results(output)}
        with output.open("a") as file:
            file.write('{"id":"batch_req_12')
        may_go_on.set()
        outage = tailrace(*command)
        assert outage.returncode == 1 and re.search("503.*the same command goes on", outage.stderr)
        assert tailrace(*command).returncode == 0
        assert len(answered) == 20 and not answered & set(server.prompts()[36:])
    assert [(it["custom_id"], it["error"]) for it in results(output)] == [(f"r{index}", None) for index in range(60)]
