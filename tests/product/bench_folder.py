"""Runs `tailrace bench`, and reads the folder of results that it leaves."""

import csv
import json

from harness import tailrace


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
