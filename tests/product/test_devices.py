"""`--device` and `--tensor-parallel`. The GPUs are emulated."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, MODEL, Server, assert_fails, environment, folder_of, reference, tailrace, wait_for
from test_pictures import VISION, assert_answers

COMPLETION = reference()["completion"]


@pytest.fixture
def gpus(emulator, tmp_path):
    """The environment of a machine with a GPU of each size, in MiB."""
    return lambda *sizes: {"TAILRACE_CUDA_LIBRARIES": str(emulator(*sizes)), "TAILRACE_CACHE": str(tmp_path / "cache")}


def file_of(env, name):
    """A file beside the emulator's libraries."""
    return Path(env["TAILRACE_CUDA_LIBRARIES"], name)


def metric(server, name):
    return float(re.search(rf"tailrace_{name}{{.*}} (\S+)", server.call("GET", "/metrics")[1])[1])


def test_a_real_model_on_two_gpus_answers_as_transformers_does(gpus, tmp_path):
    folder = folder_of(MODEL, tmp_path / "model")
    (folder / "model-config.yaml").write_text("handler:\n  tp_degree: 12\n")
    with Server(folder, "--kv-cache", "32MiB", env=gpus(2000, 2000)) as server:
        assert "degree is 2, the number of GPUs" in server.log
        assert "2 x Emulated GPU, with a back end that has been run only under emulation" in server.log
        assert json.loads(server.call("GET", "/info")[1])["tensor_parallel"] == 2
        create = server.openai().completions.create
        prompt = COMPLETION["prompt_ids"] + COMPLETION["ids"][:60]
        for cached in (0, 64):
            reply = create(model="any", prompt=prompt, max_tokens=2, temperature=0, logprobs=0)
            assert reply.usage.prompt_tokens_details.cached_tokens == cached
            ids = [
                it["id"] for it in json.loads(server.call("POST", "/tokenize", {"inputs": reply.choices[0].text})[1])
            ]
            assert ids == COMPLETION["ids"][60:62]


def test_speculation_with_a_draft_gives_the_answer_of_the_cpu(gpus, tiny):
    command = ["run", tiny, "abababab", "--max-tokens", 20]
    on_gpus = tailrace(*command, "--device", "cuda", "--tensor-parallel", 2, "--speculate", tiny, env=gpus(2800, 1400))
    assert on_gpus.returncode == 0 and on_gpus.stdout == tailrace(*command, "--device", "cpu").stdout, on_gpus


def test_auto_warns_and_uses_the_cpu_if_a_gpu_is_too_small_or_lacks_a_library(gpus, tiny):
    lacking = gpus(2000)
    # An empty file, so that a library of the machine's own cannot stand in.
    file_of(lacking, "libcublas.so.12").unlink()
    file_of(lacking, "libcublas.so.12").touch()
    command = ["run", tiny, "a", "--max-tokens", 3]
    for env, cause in [(gpus(500), "of GPU memory, and 0.5 GiB is available"), (lacking, "cannot load libcublas")]:
        assert_fails(tailrace(*command, "--device", "cuda", env=env), cause)
        fallen_back = tailrace(*command, env=env)
        assert fallen_back.stdout == tailrace(*command).stdout
        assert fallen_back.stderr.startswith("WARNING: the GPU is NOT in use") and cause in fallen_back.stderr

    assert_fails(tailrace(*command, "--device", "CUDA", env=gpus()), "no GPU")
    assert "WARNING" not in tailrace(*command, env=gpus()).stderr
    assert_fails(tailrace(*command, "--device", "cuda:1"), "CUDA_VISIBLE_DEVICES")


def test_auto_exits_if_the_driver_fails_or_the_gpu_computes_wrongly(gpus, tiny):
    command = ["run", tiny, "a", "--max-tokens", 3]
    for name, text, cause in [
        ("status", "803", "cuInit failed"),
        ("edit.sed", "/All warps have left their sums/d", "differs from the CPU's"),
    ]:
        env = gpus(2000)
        file_of(env, name).write_text(text)
        assert_fails(tailrace(*command, env=env), cause, "--device cpu")
        assert tailrace(*command, "--device", "cpu", env=env).returncode == 0


def test_show_describes_a_model_although_the_driver_fails(gpus, tiny):
    env = gpus(2000)
    file_of(env, "status").write_text("803")
    shown = tailrace("show", tiny, env=env)
    assert shown.returncode == 0 and "cuInit failed" in shown.stderr


# Each is a seeded request to /v1/completions.
SAMPLED = [
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.8, "n": 3},
    {"temperature": 1.5, "min_p": 0.2, "typical_p": 0.7},
    {"temperature": 0.5, "presence_penalty": 1, "frequency_penalty": 0.4, "logit_bias": {"9": 2}},
    {"temperature": 0, "repetition_penalty": 1.3, "min_tokens": 12},
    {"temperature": 1, "guided_regex": "[a-f]{5}[p-u]{5}"},
    {"temperature": 1, "echo": True},
]


def test_a_gpu_draws_the_tokens_that_the_cpu_does_and_sends_back_no_logits(gpus, tiny):
    def answers(server):
        requests = [{"prompt": "abcabcabc", "max_tokens": 12, "seed": 3, "logprobs": 2} | it for it in SAMPLED]
        return [choice for it in requests for choice in server.post("/v1/completions", it)["choices"]]

    env = gpus(2000)
    with Server(tiny, "--speculate", "off", env=env) as on_gpu, Server(tiny, "--device", "cpu") as on_cpu:
        file_of(env, "report").touch()
        for ours, theirs in zip(answers(on_gpu), answers(on_cpu), strict=True):
            assert ours["text"] == theirs["text"]
            ours, theirs = (it["logprobs"] for it in (ours, theirs))
            assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=0.02)
            assert ours["top_logprobs"][-1] == pytest.approx(theirs["top_logprobs"][-1], abs=0.02)
    # A row's token and two others take 32 bytes, and its logits 512. The most rows at once are the scored prompt's.
    downloads = [int(size) for size in re.findall(r"download (\d+)", file_of(env, "report").read_text())]
    assert min(downloads) == 32 and max(downloads) <= 10 * 32


def test_draft_tokens_change_no_answer_that_has_penalties_or_a_grammar(gpus, tiny):
    settings = {"prompt": "abcabcabc", "max_tokens": 60, "seed": 3, "temperature": 0.2, "ignore_eos": True}
    requests = [settings | {"frequency_penalty": 0.05}, settings | {"guided_regex": "(abc){15}"}]
    with Server(tiny, "--speculate", tiny, env=gpus(3000)) as on_gpu, Server(tiny, "--device", "cpu") as on_cpu:
        for request in requests:
            ours, theirs = (it.post("/v1/completions", request)["choices"][0]["text"] for it in (on_gpu, on_cpu))
            assert ours == theirs
        assert metric(on_gpu, "guessed_tokens_total") > 0


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4-ahead"])
def test_pictures_are_answered_as_transformers_does(gpus, name):
    with Server(VISION / name, "--device", "cuda", env=gpus(3000)) as server:
        for case in json.loads((VISION / name / "expected.json").read_text()):
            assert_answers(server, case)


def test_info_and_metrics_name_the_device_and_count_failed_captures(gpus, tiny):
    env = gpus(2000)
    with Server(tiny, env=env) as server, Server(tiny, "--device", "cpu") as on_cpu:
        for it, kind, name in [(server, "cuda", "Emulated GPU"), (on_cpu, "cpu", "thread")]:
            info = json.loads(it.call("GET", "/info")[1])
            assert info["model_device_type"] == kind and name in info["device"]
            assert f'type="{kind}",device="{info["device"]}"}} 1' in it.call("GET", "/metrics")[1]

        assert metric(server, "graph_captures_failed_total") == 0
        file_of(env, "no-graphs").touch()
        server.post("/v1/completions", {"prompt": "a", "max_tokens": 8, "ignore_eos": True})
        assert metric(server, "graph_captures_failed_total") >= 1
        wait_for(lambda: "could not become a CUDA graph" in server.log)


def test_eight_gpus_connect_within_the_shared_memory_of_a_container(gpus, tiny):
    def run(**variables):
        script = 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"'
        container = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "container"]
        command = [*container, BINARY, "run", tiny, "a", "--max-tokens", "3", "--tensor-parallel", "8"]
        env = environment(gpus(*[1400] * 8) | variables)
        return subprocess.run(command, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL, timeout=900)

    assert run().stdout == tailrace("run", tiny, "a", "--max-tokens", 3).stdout
    # NCCL's own default, which a user's setting keeps.
    assert_fails(run(NCCL_BUFFSIZE="4194304"), "no space left in /dev/shm", "--shm-size")


def test_a_gpu_that_fails_makes_the_server_unhealthy_and_ends_it(gpus, tiny):
    env = gpus(1400)
    with Server(tiny, env=env) as server:
        file_of(env, "unplugged").touch()
        assert server.call("POST", "/generate", {"inputs": "a"})[0] >= 400
        wait_for(lambda: server.call("GET", "/ping")[0] == 503)
        assert server.process.wait(timeout=60) == 1
        wait_for(lambda: "error: the engine has stopped: " in server.log and "illegal memory access" in server.log)


def test_on_a_cpu_a_config_gets_one_shard_and_the_flag_any_number(tiny):
    for flags, shards in [([], 1), (["--tensor-parallel", 12], 12)]:
        with Server(*flags, env={"TAILRACE_MODEL": str(tiny), "SM_NUM_GPUS": "4"}) as server:
            assert json.loads(server.call("GET", "/info")[1])["tensor_parallel"] == shards
            assert ("degree is 1, because a CPU is one device" in server.log) == (shards == 1)
