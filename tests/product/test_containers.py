"""Where `tailrace serve` listens when no --host is given.

The machine that runs these tests may itself be a container. So each server gets a root folder of its own, which has
only the signs that the test puts there, and a network of its own, in which nobody can reach it."""

import os
import re
import shutil
import subprocess

import pytest
from harness import BINARY, ROOT

CHROOT = shutil.which("chroot", path=f"{os.environ['PATH']}:/usr/sbin")
UNSHARE = [shutil.which("unshare"), "--map-root-user", "--net", "--mount"]
HAS_THE_HOSTS_PROCESSES = os.stat("/proc/self/ns/pid").st_ino == 0xEFFFFFFC


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for library in re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", BINARY], text=True)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    shutil.copy(BINARY, root / "tailrace")
    shutil.copytree(tiny, root / "model")
    for folder in ("proc", "run", "opt"):
        (root / folder).mkdir()
    return root


def start_up_log(root, *arguments, processes, file=None, **variables):
    """`processes` is "shared" with this test, "own" under an init process, or "first" if the server is that process."""
    serve = [CHROOT, root, "/tailrace", "serve", *arguments]
    if processes == "shared":
        wrapper = ["/bin/sh", "-c", 'mount --rbind /proc "$0/proc" && exec "$@"', root]
    else:
        script = 'exec "$@"' if processes == "first" else '"$@"; exit'
        wrapper = ["--pid", "--kill-child", f"--mount-proc={root}/proc", "/bin/sh", "-c", script, "init"]
    env = {"PATH": os.environ["PATH"], "TAILRACE_MODEL": "/model"} | variables
    if file:
        (root / file).touch()
    with subprocess.Popen([*UNSHARE, *wrapper, *serve], env=env, stderr=subprocess.PIPE, text=True) as server:
        log = ""
        while "Try: " not in log and (line := server.stderr.readline()):
            log += line
        server.kill()
    if file:
        (root / file).unlink()
    assert "Try: " in log, log
    return log


def address(log):
    return re.search(r"Serving on http://(\S+)", log)[1]


@pytest.mark.parametrize(
    "signs",
    [
        pytest.param({"processes": "own", "file": ".dockerenv"}, id="Docker"),
        pytest.param({"processes": "own", "file": "run/.containerenv"}, id="Podman"),
        pytest.param({"processes": "own", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}, id="Kubernetes"),
        pytest.param({"processes": "own", "file": "opt/ml"}, id="SageMaker"),
        pytest.param({"processes": "shared", "SAGEMAKER_BIND_TO_PORT": "8080"}, id="a SageMaker pipeline"),
        pytest.param({"processes": "first"}, id="a runtime that leaves no mark"),
    ],
)
def test_a_container_listens_on_all_interfaces(root, signs):
    log = start_up_log(root, **signs)
    assert address(log) == "0.0.0.0:8080" and "warning" not in log


def test_the_dockerfile_marks_its_image_as_a_container(root):
    variables = dict(re.findall(r"^ENV (\w+)=(\S+)", (ROOT / "Dockerfile").read_text(), re.M))
    assert address(start_up_log(root, processes="shared", **variables)) == "0.0.0.0:8080"


@pytest.mark.parametrize(
    "signs",
    [
        pytest.param({"processes": "shared"}, id="a laptop"),
        pytest.param({"processes": "own"}, id="WSL"),
        pytest.param(
            {"processes": "shared", "file": ".dockerenv"},
            id="a toolbox, or a virtual machine made from an image",
            marks=pytest.mark.skipif(not HAS_THE_HOSTS_PROCESSES, reason="no container can enter its host's namespace"),
        ),
    ],
)
def test_any_other_machine_listens_on_loopback(root, signs):
    assert address(start_up_log(root, **signs)) == "127.0.0.1:8080"


def test_a_target_or_a_host_wins_over_the_container(root):
    assert address(start_up_log(root, "/model", processes="first")) == "127.0.0.1:8080"
    assert address(start_up_log(root, "--host", "127.0.0.1", processes="first")) == "127.0.0.1:8080"


def test_listening_beyond_loopback_warns_unless_there_is_a_key(root):
    def warns(*arguments):
        return "give it an --api-key" in start_up_log(root, *arguments, "--host", "0.0.0.0", processes="shared")

    assert [warns("/model"), warns(), warns("--api-key", "secret")] == [True, True, False]
