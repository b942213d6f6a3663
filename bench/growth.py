"""CPU time and memory at a usual size and at ten times that. The models are tiny, so that their work hides nothing.

It fails if a cost grows much faster than its input, or if a job is not done.
"""

import argparse
import tempfile
from pathlib import Path

from growth_cases import Case, all_cases
from growth_costs import Failed

# At ten times the size, a linear cost is 10 times as large, and a quadratic one 100 times. The margin is for noise.
MAX_RATIO = 20
# Memory comes from the system in large pieces, so a smaller rise than this counts as this much.
LEAST_BYTES = 2_000_000
COLUMNS = ["Usual size", "CPU time, ms", "At 10 times", "Ratio", "Memory, MB", "At 10 times", "Ratio"]


def report(case: Case) -> list[str]:
    """Prints the case's row, and returns the targets that it missed."""
    try:
        usual, large = case.measure(case.usual_size), case.measure(10 * case.usual_size)
    except Failed as error:
        return [f"{case.name}: {error}"]
    time_ratio = large.cpu_seconds / usual.cpu_seconds
    memory_ratio = max(large.peak_bytes, LEAST_BYTES) / max(usual.peak_bytes, LEAST_BYTES)
    times = f"{1e3 * usual.cpu_seconds:,.0f} | {1e3 * large.cpu_seconds:,.0f} | {time_ratio:.1f}"
    memories = f"{usual.peak_bytes / 1e6:,.0f} | {large.peak_bytes / 1e6:,.0f} | {memory_ratio:.1f}"
    print(f"| {case.name} | {case.usual_size:,} | {times} | {memories} |", flush=True)
    ratios = {"CPU time": time_ratio, "memory": memory_ratio}
    return [f"{case.name}: {ratio:.0f} times the {cost}" for cost, ratio in ratios.items() if ratio > MAX_RATIO]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run growth", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the cases whose names have this text")
    texts = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        cases = [case for case in all_cases(Path(scratch)) if any(text in case.name for text in texts)]
        if not cases:
            parser.error(f"no case's name has any of {texts}")
        print(f"| Input | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
        missed = [miss for case in cases for miss in report(case)]
    if missed:
        raise SystemExit("\n".join(["missed:", *missed]))


if __name__ == "__main__":
    main()
