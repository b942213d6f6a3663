"""Times Tailrace and llama.cpp on the same work, one server at a time, and prints a table.

In the first round llama.cpp runs with each of its settings; later rounds keep its fastest. The best
round counts for both. Run nothing else meanwhile.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ceilings import ideal_rates, measure_ceilings
from servers import PEERS, Command, checkpoint, gguf_file, llama_command, serving, tailrace_command
from workloads import FIGURES, WARM_UP, Rates, Workload, measure

DEFAULT_FIGURES = {"135M": list(FIGURES), "360M": list(FIGURES), "1.7B": ["decode", "prefill"]}
TAILRACE = "Tailrace"


class Result(NamedTuple):
    model: str
    weights: str
    workload: str
    tailrace: float
    llama: float
    llama_settings: str
    share_of_ceiling: float


def run_once(name: str, command: Command, work: Workload, seed: int) -> Rates:
    with serving(command) as server:
        ids = random.Random(seed)
        measure(server.url, WARM_UP, ids)
        rates = measure(server.url, work, ids)
    print(f"  {name}:", *(f"{kind} {rate:.1f}" for kind, rate in rates._asdict().items()), file=sys.stderr)
    return rates


def race(size: str, weights: str, work: Workload, figures: list[str], rounds: int) -> Iterator[Result]:
    print(size, weights, *figures, file=sys.stderr)
    commands = {TAILRACE: tailrace_command(checkpoint(size), "--weights", weights, "--speculate", "off")}
    for kind, flash in product(PEERS[weights], ["on", "off"]):
        commands[f"{kind}, flash attention {flash}"] = llama_command(gguf_file(size, kind), flash, work)
    runs: list[tuple[str, Rates]] = []
    ideals = []

    def best(figure: str, ours: bool) -> tuple[float, str]:
        return max((getattr(rates, FIGURES[figure][1]), name) for name, rates in runs if (name == TAILRACE) == ours)

    # Short runs are the noisiest, and the cheapest to repeat.
    for _ in range(rounds * (3 if figures == ["decode"] else 1)):
        seed, ceilings = random.getrandbits(60), measure_ceilings()
        print(f"  ceilings: {ceilings}", file=sys.stderr)
        ideals.append(ideal_rates(checkpoint(size), weights, work, ceilings))
        runs += [(name, run_once(name, command, work, seed)) for name, command in commands.items()]
        commands = {name: commands[name] for name in [TAILRACE, *(best(figure, ours=False)[1] for figure in figures)]}
    for figure in figures:
        rate, ideal = best(figure, ours=True)[0], max(getattr(rates, FIGURES[figure][1]) for rates in ideals)
        yield Result(size, weights, figure, rate, *best(figure, ours=False), rate / ideal)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run race", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=list(DEFAULT_FIGURES), default=["360M", "1.7B"])
    parser.add_argument("--weights", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--only", nargs="+", choices=list(FIGURES))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="one object a line, in place of the table")
    args = parser.parse_args()
    if not args.json:
        print("| Model | Weights | Workload | Tailrace | llama.cpp | Ratio | Of ceiling | llama.cpp's best settings |")
        print("|---|---|---|--:|--:|--:|--:|---|")
    for size, weights in product(args.model, args.weights):
        figures_by_work: dict[Workload, list[str]] = {}
        for figure in args.only or DEFAULT_FIGURES[size]:
            figures_by_work.setdefault(FIGURES[figure][0], []).append(figure)
        for work, figures in figures_by_work.items():
            for result in race(size, weights, work, figures, max(args.rounds, 1)):
                rates = f"{result.tailrace:.1f} | {result.llama:.1f} | {result.tailrace / result.llama:.2f}"
                row = f"| {size} | `{weights}` | `{result.workload}` | {rates} | {result.share_of_ceiling:.0%} |"
                row += f" {result.llama_settings} |"
                print(json.dumps(result._asdict()) if args.json else row, flush=True)


if __name__ == "__main__":
    main()
