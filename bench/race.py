"""Times Tailrace and llama.cpp on the same work, one server at a time, and prints a table.

In the first round llama.cpp runs with each of its settings; later rounds keep its fastest. The best
round counts for both. Run nothing else meanwhile.
"""

import argparse
import json
import random
import sys
from itertools import product
from typing import NamedTuple

from servers import Command, checkpoint, llama_command, serving, tailrace_command
from workloads import WARM_UP, WORKLOADS, Workload, tokens_per_second

# For each of our --weights, the GGUF types that it is compared with.
PEERS = {"exact": ["F16", "BF16"]}


class Result(NamedTuple):
    model: str
    weights: str
    workload: str
    tailrace: float
    llama: float
    llama_settings: str


def measure(name: str, command: Command, work: Workload, seed: int) -> float:
    with serving(command) as url:
        tokens_per_second(url, WARM_UP, seed + 1)
        rate = tokens_per_second(url, work, seed)
    print(f"  {name}: {rate:.1f} tokens/s", file=sys.stderr)
    return rate


def race(size: str, weights: str, workload: str, rounds: int) -> Result:
    print(size, weights, workload, file=sys.stderr)
    work, ours = WORKLOADS[workload], tailrace_command(checkpoint(size))
    settings = product(PEERS[weights], ["on", "off"])
    peers = {f"{kind}, flash attention {flash}": llama_command(size, kind, flash, work) for kind, flash in settings}
    our_best, their_best = 0.0, (0.0, "")
    for _ in range(rounds):
        seed = random.getrandbits(60)
        our_best = max(our_best, measure("Tailrace", ours, work, seed))
        their_best = max(their_best, *((measure(name, peer, work, seed), name) for name, peer in peers.items()))
        peers = {their_best[1]: peers[their_best[1]]}
    return Result(size, weights, workload, our_best, *their_best)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=["135M", "360M", "1.7B"], default=["360M"])
    parser.add_argument("--weights", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="one object a line, in place of the table")
    args = parser.parse_args()
    if not args.json:
        print("| Model | Weights | Workload | Tailrace | llama.cpp | Ratio | llama.cpp's best settings |")
        print("|---|---|---|--:|--:|--:|---|")
    for size, weights, workload in product(args.model, args.weights, args.only):
        result = race(size, weights, workload, max(args.rounds, 1))
        rates = f"{result.tailrace:.1f} | {result.llama:.1f} | {result.tailrace / result.llama:.2f}"
        row = f"| {size} | `{weights}` | `{workload}` | {rates} | {result.llama_settings} |"
        print(json.dumps(result._asdict()) if args.json else row, flush=True)


if __name__ == "__main__":
    main()
