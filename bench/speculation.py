"""Decoding speed with speculation, as a ratio to the same binary without it, and the share of tokens guessed.

The servers stay up side by side and take each task in turn, so that they share the machine's moods.
Every answer must be the same in all of them.
"""

import argparse
import random
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from servers import ROOT, checkpoint, serving, tailrace_command
from workloads import WARM_UP, Timed, measure, random_prompt, stream

QUESTIONS = """\
Explain how a heat pump works.
What should I pack for a week of hiking in October?
Write a short email asking my landlord to fix the boiler.
Why did the Western Roman Empire fall?
Give me a simple recipe for lentil soup.
What is the difference between a virus and a bacterium?
Tell me a story about a lighthouse keeper.
How do I prepare for a job interview?
What are the pros and cons of working from home?
Explain compound interest with an example.
Write a Python function that merges two sorted lists.
Write a SQL query that finds the five customers with the most orders.
How do I read a CSV file in Python and sum one column?
Write a JavaScript function that debounces another function.
Implement binary search in C.
Write a bash script that renames every .jpeg file in a folder to .jpg.
Write a Python class for a stack, with push, pop and peek.
What does git rebase do, and when should I use it?
Write a Dockerfile for a small Flask app.
Write a Rust function that counts the words in a string."""

# Each of the three servers goes first twice.
LEADS = ["Help", "Quick", "Hello", "Please", "Question", "Task"]

Request = dict[str, Any]


def chat(message: str, max_tokens: int, **fields: float) -> Request:
    return {"messages": [{"role": "user", "content": message}], "max_tokens": max_tokens, **fields}


def accepted(answer: Timed) -> int:
    return int(answer.usage["completion_tokens_details"]["accepted_prediction_tokens"])


def tasks() -> dict[str, list[list[Request]]]:
    """Each task is a list of batches, whose requests are sent at once."""
    questions, ids = QUESTIONS.splitlines(), random.Random(1)
    code = (ROOT / "tests/reference/texts/code.txt").read_text()
    prose = textwrap.shorten((ROOT / "tests/reference/texts/long.txt").read_text(), 900, placeholder="")
    prose = prose[: prose.rindex(".") + 1].replace(" the ", " teh ", 3)
    edits = [
        f"Add type hints to this code. Reply with the whole code and nothing else.\n\n```python\n{code}```",
        f"Fix the spelling mistakes in this text. Reply with the whole text and nothing else.\n\n{prose}",
    ]
    return {
        "20 chat and code prompts": [[chat(question, 64)] for question in questions],
        "editing a given text": [[chat(edit, 256)] for edit in edits],
        "sampling at temperature 1": [[chat(question, 64, temperature=1, seed=1)] for question in questions[:4]],
        "random tokens, sampled": [
            [{"prompt": random_prompt(ids, 64), "max_tokens": 48, "temperature": 1.5, "seed": 1, "ignore_eos": True}]
            for _ in range(9)
        ],
        "16 clients at once": [[chat(f"{lead}: {text}", 32) for text in questions[4:]] for lead in LEADS],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run speculation", description=__doc__)
    parser.add_argument("--model", choices=["360M", "1.7B"], default="1.7B")
    parser.add_argument("--weights", default="exact")
    parser.add_argument("--only", nargs="+", default=[""], help="the tasks with one of these in their name")
    args = parser.parse_args()
    command = partial(tailrace_command, checkpoint(args.model), "--weights", args.weights, "--speculate")
    print("| Task | `off`, tokens/s | `lookup` | Drafted by 135M |\n|---|--:|--:|--:|")
    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        urls = [stack.enter_context(serving(command(mode))).url for mode in ("off", "lookup", str(checkpoint("135M")))]
        for url in urls:
            measure(url, WARM_UP, random.Random(0))
        for name, batches in tasks().items():
            if not any(word in name for word in args.only):
                continue
            tokens, seconds, guessed = 0, [0.0] * len(urls), [0] * len(urls)
            for turn, batch in enumerate(batches):
                texts = set()
                for index in ((turn + place) % len(urls) for place in range(len(urls))):
                    answers = list(pool.map(partial(stream, urls[index]), batch))
                    # In a batch, prompts and answers overlap in an order that varies, so all of it counts.
                    seconds[index] += max(answer.last for answer in answers) - answers[0].first * (len(batch) == 1)
                    guessed[index] += sum(map(accepted, answers))
                    texts.add(tuple(answer.text for answer in answers))
                if len(texts) > 1:
                    raise SystemExit(f"speculation changed an answer: {texts}")
                tokens += sum(answer.usage["completion_tokens"] - 1 for answer in answers)
            cells = [f"{seconds[0] / seconds[mode]:.2f} ({guessed[mode] / tokens:.0%})" for mode in (1, 2)]
            print(f"| {name} | {tokens / seconds[0]:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
