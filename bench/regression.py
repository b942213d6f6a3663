"""Times this build against another Tailrace binary, such as the last release, and fails if it has become slower.

Both servers take turns on the same prompts, and the median ratio of neighbouring rounds cancels the machine's drift.
Where a process's memory lands moves its speed by a few percent, so each server is launched several times.
"""

import argparse
import random
import statistics
from itertools import product
from pathlib import Path

from servers import TAILRACE, Command, checkpoint, serving
from workloads import WARM_UP, Workload, measure

# Short rounds, so that the two sides of a ratio are close in time.
FIGURES = {
    "decode": (Workload(1, 1, 32, 48), "decode"),
    "prefill": (Workload(1, 1, 512, 1), "prefill"),
    "serve16": (Workload(16, 16, 16, 16), "output"),
}
ROUNDS_PER_LAUNCH = 2
LEAST_RATIO = 0.97


def ratio(ours: str, other: str, figure: str) -> float:
    work, rate = FIGURES[figure]
    seed = random.getrandbits(60)
    order = random.sample([ours, other], 2)
    rates: dict[str, float] = {url: getattr(measure(url, work, random.Random(seed)), rate) for url in order}
    return rates[ours] / rates[other]


def median_ratios(other_binary: Path, arguments: Command, launches: int) -> list[float]:
    ratios: dict[str, list[float]] = {figure: [] for figure in FIGURES}
    for _ in range(launches):
        with serving([TAILRACE, *arguments]) as ours, serving([other_binary, *arguments]) as other:
            for server in ours, other:
                measure(server.url, WARM_UP, random.Random())
            for figure, _ in product(FIGURES, range(ROUNDS_PER_LAUNCH)):
                ratios[figure].append(ratio(ours.url, other.url, figure))
    return [statistics.median(values) for values in ratios.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the binary to compare with")
    parser.add_argument("--size", default="135M")
    parser.add_argument("--weights", nargs="+", default=["exact", "int8", "int4"])
    parser.add_argument("--isa", nargs="+", default=[None], help="for both binaries; by default each chooses")
    parser.add_argument("--launches", type=int, default=7)
    options = parser.parse_args()

    print("| Instruction set | Weights |", " | ".join(FIGURES), "|\n|---|---|" + "--:|" * len(FIGURES))
    all_ratios = []
    for isa, weights in product(options.isa, options.weights):
        arguments = ["serve", str(checkpoint(options.size)), "--weights", weights, "--speculate", "off"]
        arguments += ["--isa", isa] if isa else []
        ratios = median_ratios(options.other.resolve(), arguments, options.launches)
        print(f"| {isa or 'default'} | {weights} |", " | ".join(f"{it:.3f}" for it in ratios), "|", flush=True)
        all_ratios += ratios
    if min(all_ratios) < LEAST_RATIO:
        raise SystemExit(f"a ratio is under {LEAST_RATIO}")


if __name__ == "__main__":
    main()
