"""`tailrace compile`, killed before each call with which it changes a folder. strace delivers the signal."""

import shutil
import subprocess
from itertools import count

import pytest
from fake_hub import write_tiny
from harness import BINARY, tailrace

# A `?` lets strace pass over a call that this architecture lacks.
CHANGES = ["?rename,?renameat,?renameat2", "?link,linkat", "?unlink", "unlinkat", "?mkdir,mkdirat"]
# As on a file system without hard links.
NO_LINKS = ["-e", "inject=?link,linkat:error=EPERM"]


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def answer(folder):
    result = tailrace("run", folder, "abc", "--max-tokens", 12, "--threads", 1)
    assert result.returncode == 0, result.stderr
    return result.stdout


def compile_model(checkpoint, folder):
    result = tailrace("compile", checkpoint, "-o", folder, "--threads", 1)
    assert result.returncode == 0, result.stderr


def is_killed(checkpoint, folder, calls, number, more=()):
    """False if the compile makes fewer such calls, and so succeeds."""
    strace = ["strace", "-o", "/dev/null", *more, "-e", f"inject={calls}:signal=KILL:when={number}"]
    result = subprocess.run([*strace, BINARY, "compile", checkpoint, "-o", folder], capture_output=True, text=True)
    assert result.returncode in (0, -9), result.stderr
    return result.returncode == -9


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two checkpoints and their compiled forms. Each has a file that the other lacks, and they answer differently."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    write_tiny(old)
    write_tiny(new, num_hidden_layers=1)
    (old / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (new / "generation_config.json").write_text("{}")
    compiled = tmp_path_factory.mktemp("compiled")
    compile_model(old, compiled / "old")
    compile_model(new, compiled / "new")
    assert answer(compiled / "old") != answer(compiled / "new")
    return new, compiled / "old", compiled / "new"


@pytest.mark.parametrize(("changes", "more"), [(CHANGES, []), (CHANGES[:1], NO_LINKS)], ids=["links", "no links"])
def test_a_kill_at_any_moment_leaves_one_whole_model(models, tmp_path, changes, more):
    checkpoint, old, new = models
    answers = set()
    for calls in changes:
        for number in count(1):
            folder = shutil.copytree(old, tmp_path / f"{calls}-{number}")
            (folder / ".gitattributes").write_text("mine")
            was_killed = is_killed(checkpoint, folder, calls, number, more)
            answers.add(answer(folder))
            compile_model(checkpoint, folder)
            assert contents(folder) == contents(new) | {".gitattributes": b"mine"}, (calls, number)
            if not was_killed:
                break
    assert answers == {answer(old), answer(new)}


def test_a_kill_while_the_old_model_is_put_back_leaves_it_whole(models, tmp_path):
    checkpoint, old, new = models
    expected = answer(old)
    for number in range(1, len(contents(old)) + 2):
        folder = shutil.copytree(old, tmp_path / str(number))
        # Every new file has been moved in, except the manifest.
        assert is_killed(checkpoint, folder, CHANGES[0], len(contents(new)) + 1)
        assert not (folder / "tailrace.json").exists()
        assert is_killed(checkpoint, folder, CHANGES[0], number)
        assert answer(folder) == expected
        compile_model(checkpoint, folder)
        assert contents(folder) == contents(new)


def test_a_kill_in_an_empty_folder_is_followed_by_a_rerun(models, tmp_path):
    checkpoint, _, new = models
    assert is_killed(checkpoint, tmp_path, CHANGES[0], 3)
    compile_model(checkpoint, tmp_path)
    assert contents(tmp_path) == contents(new)
