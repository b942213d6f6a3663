"""Builds as maturin does, and puts the `tailrace` binary in the wheel too.

A console script would not do: `tailrace image` and `tailrace local` need a program that runs without Python.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

SCRIPTS = Path("python/data/scripts")


def add_command() -> None:
    build = [
        "cargo",
        "build",
        "--locked",
        "--release",
        "--bin",
        "tailrace",
        # Naming both packages gives the dependencies the features that maturin then asks for, so they are built once.
        "--package=tailrace",
        "--package=tailrace-python",
        "--message-format",
        "json-render-diagnostics",
    ]
    [binary] = filter(
        None, (json.loads(line).get("executable") for line in subprocess.check_output(build).splitlines())
    )
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    shutil.copy(binary, SCRIPTS)


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    add_command()
    return str(maturin.build_wheel(*arguments, **keywords))


def build_editable(*arguments: Any, **keywords: Any) -> str:
    add_command()
    return str(maturin.build_editable(*arguments, **keywords))
