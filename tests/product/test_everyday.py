"""`pull`, `list`, `rm` and `show`, and what `run` and `serve` tell a newcomer."""

import fcntl
import json
import re
import tarfile

import pytest
from agent_model import write_agent_model
from fake_hub import WEIGHTS, FakeHub
from harness import MODEL, ROOT, Server, assert_fails, reference, tailrace
from huggingface_hub import scan_cache_dir
from scripted_server import ScriptedServer
from test_pictures import SEEING

GGUF = ROOT / "crates/model/tests/formats/gguf"


@pytest.fixture
def hub(tmp_path):
    hub = FakeHub(tmp_path / "home")
    hub.env["TAILRACE_CACHE"] = str(tmp_path / "own")
    yield hub
    hub.close()


def as_json(*arguments, env=None):
    result = tailrace(*arguments, "--json", env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_pull_list_and_rm_agree_with_huggingface_hub(hub, tmp_path):
    assert "no models" in tailrace("list", env=hub.env).stdout
    assert tailrace("pull", "org/tiny", env=hub.env).returncode == 0
    assert tailrace("run", "org/tiny", "12", "--max-tokens", 1, env=hub.env | {"HF_HUB_OFFLINE": "1"}).returncode == 0
    [repository], [listed] = scan_cache_dir(tmp_path / "home/hub").repos, as_json("list", env=hub.env)
    assert listed["model"] == repository.repo_id and 0 <= listed["bytes"] - repository.size_on_disk < 100
    assert {file["name"]: file["bytes"] for file in listed["files"]} == {
        name: len(it) for name, it in hub.files.items()
    }
    assert re.search(r"org/tiny +safetensors +\d{4}-", tailrace("list", env=hub.env).stdout)

    assert_fails(tailrace("rm", "org/tiny", "org/absent", env=hub.env), "org/absent", "not in the cache")
    assert_fails(tailrace("rm", tmp_path, env=hub.env), "your own")
    assert "Would free" in tailrace("rm", "org/tiny", "--dry-run", env=hub.env).stdout
    with next((tmp_path / "home/hub/.locks").glob("*/*.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert_fails(tailrace("rm", "org/tiny", env=hub.env), "being fetched")
    removed = tailrace("rm", "org/tiny", env=hub.env)
    assert (
        all(name in removed.stdout for name in [*hub.files, str(repository.repo_path)]) and "shared" in removed.stderr
    )
    assert not scan_cache_dir(tmp_path / "home/hub").repos and as_json("list", env=hub.env) == []


def test_rm_takes_one_gguf_file_or_an_archives_copy_and_nothing_else(hub, tiny, tmp_path):
    first, second = GGUF / "Q4_K_M.gguf", GGUF / "Q8_0.gguf"
    hub.files |= {"m-Q4_K_M.gguf": first.read_bytes(), "m-Q8_0.gguf": second.read_bytes()}
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tiny, ".")
    as_json("pull", "org/tiny:Q4_K_M", "org/tiny:Q8_0", tmp_path / "model.tar.gz", env=hub.env)
    assert [it["model"] for it in as_json("list", env=hub.env)] == [str(tmp_path / "model.tar.gz"), "org/tiny"]
    file, _ = as_json("rm", "org/tiny:q4_k_m", tmp_path / "model.tar.gz", env=hub.env)
    assert file["bytes"] == first.stat().st_size and (tmp_path / "model.tar.gz").exists()
    [repository] = scan_cache_dir(tmp_path / "home/hub").repos
    assert repository.size_on_disk == second.stat().st_size and len(as_json("list", env=hub.env)) == 1


def test_show_fetches_no_weights(hub, tmp_path):
    shown = as_json("show", "org/tiny", env=hub.env)
    assert not hub.downloads and [it["weights"] for it in shown["memory"]] == ["exact", "bf16", "int8", "int4"]
    assert WEIGHTS not in str(as_json("list", env=hub.env))

    # These two keep RoPE's settings in a tensor, and the rest of each file is in no header.
    for path in [*GGUF.glob("gemma4*.gguf"), *GGUF.glob("llama*.gguf")]:
        hub.files["m-Q8_0.gguf"] = path.read_bytes()
        remote, local = as_json("show", "org/tiny:Q8_0", env=hub.env), as_json("show", path)
        assert remote["memory"] == local["memory"] and remote["parameters"] == local["parameters"], path
    assert path and not list(tmp_path.rglob("*.gguf"))


def test_show_gives_the_memory_that_the_model_then_takes(tmp_path):
    shown = as_json("show", MODEL)
    # The model's card has 134.5 million, and its config 30 layers with 3 KV heads of 64 values.
    assert round(shown["parameters"], -5) == 134_500_000 and (shown["tools"], shown["reasoning"]) == ("taught", False)
    exact, _, int8, _ = shown["memory"]
    assert exact["bytes_by_context"]["8192"] - exact["bytes_by_context"]["4096"] == 4096 * 30 * 2 * 3 * 64 * 2
    compiled = as_json("compile", MODEL, "--weights", "int8", "-o", tmp_path / "m")
    assert int8["weight_bytes"] == pytest.approx(compiled["weight_bytes"], rel=0.01)
    assert as_json("show", tmp_path / "m")["memory"] == [int8] and exact["fitting_context"] == 8192
    assert "up to 352 tokens" in tailrace("show", MODEL, "--kv-cache", "8MiB").stdout

    with Server(tmp_path / "m") as server:
        taken = float(re.search(r"It takes ([\d.]+) MiB of memory, and up to [\d.]+ GiB more", server.log)[1])
    assert int8["weight_bytes"] < taken * 2**20 < int8["bytes_by_context"]["4096"]


def test_show_says_what_a_model_can_do_and_what_does_not_fit(tmp_path):
    agent = as_json("show", write_agent_model(tmp_path))
    assert (agent["tools"], agent["reasoning"], agent["images"]) == ("native", True, False)
    assert as_json("show", SEEING)["images"]
    config = json.loads((tmp_path / "config.json").read_text())
    huge = {"hidden_size": 32768, "intermediate_size": 131072, "num_attention_heads": 256, "num_hidden_layers": 900}
    (tmp_path / "config.json").write_text(json.dumps(config | huge))
    assert [it["fitting_context"] for it in as_json("show", tmp_path)["memory"]] == [None] * 4
    assert_fails(tailrace("show", "sagemaker://a"), "remote endpoint")


def test_run_says_that_chat_is_the_way_when_a_question_gets_nothing():
    question = reference()["chat"]["messages"][0]["content"]
    for prompt, flags, is_hinted in [("What is the capital of France?", [], True), (question, ["--chat"], False)]:
        result = tailrace("run", MODEL, prompt, "--max-tokens", 4, *flags)
        assert ("add --chat" in result.stderr, result.stdout.strip() == "") == (is_hinted, is_hinted)


def test_run_has_a_system_prompt_top_p_help_and_bye():
    system = {"role": "system", "content": "Rhyme."}
    with ScriptedServer() as server:
        assert tailrace("run", server.url, "Q", "--system", "Rhyme.", "--top-p", 0.5).returncode == 0
        chat = tailrace("run", server.url, "--system", "Rhyme.", input="A\n/help\n/clear\nB\n/bye\nC\n")
    assert chat.returncode == 0 and "/clear   Start afresh" in chat.stderr
    bodies = [seen["body"] for seen in server.seen]
    assert [body["messages"] for body in bodies] == [[system, {"role": "user", "content": text}] for text in "QAB"]
    assert (bodies[0]["top_p"], "temperature" in bodies[0], bodies[1]["temperature"]) == (0.5, False, 0)


def test_a_flag_of_vllm_or_llama_cpp_is_answered_with_ours():
    for arguments, advice in [
        ("serve m --max-model-len 4096", ["use --context 4096"]),
        ("serve m --tensor_parallel_size=2 --enable-auto-tool-choice", ["use --tensor-parallel 2", "leave it out"]),
        ("serve -hf owner/name -ngl 99 -c 512", ["with no flag", "use --device", "use --context 512"]),
        ("run m -n 5 --temp 0.7", ["use --max-tokens 5", "use --temperature 0.7"]),
    ]:
        result = tailrace(*arguments.split())
        lines = result.stderr.splitlines()
        assert result.returncode == 2 and all(it in line for it, line in zip(advice, lines, strict=True)), lines
    assert "--context" in tailrace("serve", "m", "--contex", 5).stderr
