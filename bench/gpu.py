"""Checks, times and profiles the GPU back end beside transformers, on random weights that it makes itself.

It needs no network: only the files `gpu*.py`, the `tailrace` binary, and the Python packages torch and transformers,
whose CUDA libraries Tailrace is pointed to. It fails if a row does. A missed speed target is only marked.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import gpu_fast
import gpu_profiled
import gpu_right
import torch
import transformers
from gpu_models import SHAPES
from gpu_rows import Rig, Verdict, run_stage

STAGES = {"right": gpu_right.rows, "fast": gpu_fast.rows, "profiled": gpu_profiled.rows}
# The 13B shape needs room for transformers' copy of the weights, Tailrace's, and the KV cache.
LARGE_GPU_BYTES = 72 << 30


def default_shapes() -> list[str]:
    if not torch.cuda.is_available():
        return ["tiny"]
    is_large = torch.cuda.get_device_properties(0).total_memory > LARGE_GPU_BYTES
    return ["13B", "8B"] if is_large else ["1B"]


def parse_arguments() -> argparse.Namespace:
    built = Path(__file__).parents[1] / "target/release/tailrace"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", default=str(built) if built.exists() else "tailrace", help="a file, or a command")
    add("--only", nargs="+", choices=list(STAGES), default=list(STAGES), help="the stages to run")
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help="the rows to run, such as sampling or 'int4-*'")
    add("--list", action="store_true", help="print the rows' names, and run none")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for trying this script itself")
    add("--gpus", type=int, default=max(1, torch.cuda.device_count()), help="the most that a check is split over")
    add("--shapes", nargs="+", choices=list(SHAPES), default=default_shapes(), help="what is timed and profiled")
    add("--weights", nargs="+", choices=["exact", "int8", "int4"], default=["exact"], help="what is timed and profiled")
    add("--budget", type=float, default=280, metavar="SECONDS", help="after so long, a stage begins no more rows")
    add("--patience", type=float, default=1, metavar="FACTOR", help="multiplies every time-out but the budget")
    add("--scratch", type=Path, help="where the weights go; 13B takes 26 GB")
    arguments = parser.parse_args()
    if not arguments.list and not shutil.which(arguments.binary):
        parser.error(f"--binary {arguments.binary} is not a program")
    if arguments.patience <= 0:
        parser.error(f"--patience must be above 0, not {arguments.patience}")
    return arguments


def run(arguments: argparse.Namespace, scratch: Path) -> Counter[Verdict]:
    rig = Rig(
        binary=Path(shutil.which(arguments.binary) or arguments.binary).resolve(),
        device=arguments.device,
        gpus=arguments.gpus,
        shapes=arguments.shapes,
        weights=arguments.weights,
        patience=arguments.patience,
        scratch=scratch,
    )
    stages = {stage: list(STAGES[stage](rig)) for stage in arguments.only}
    for pattern in arguments.rows:
        if not any(fnmatchcase(row.name, pattern) for rows in stages.values() for row in rows):
            sys.exit(f"--rows {pattern} matches no row; --list names them")
    verdicts: Counter[Verdict] = Counter()
    for stage, rows in stages.items():
        chosen = [row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in arguments.rows)]
        if chosen and arguments.list:
            print(f"{stage}:", *(row.name for row in chosen))
        elif chosen:
            verdicts += run_stage(rig, stage, chosen, arguments.budget)
    return verdicts


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("TAILRACE_CUDA_LIBRARIES", str(Path(torch.__file__).parents[1]))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # An interrupt unwinds the stack, which ends the servers and removes the weights.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch, torch.no_grad():
        verdicts = run(arguments, Path(scratch))
    if verdicts:
        print("\nRows:", ", ".join(f"{verdicts[verdict]} {verdict.value}" for verdict in Verdict))
    sys.exit(1 if verdicts[Verdict.FAILED] else 0)


if __name__ == "__main__":
    main()
