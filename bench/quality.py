"""The mean KL divergence of quantised from exact weights: ours and llama.cpp's, over the same tokens."""

import argparse
import inspect
import json
import re
import struct
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

from gguf import GGUFReader
from servers import PEERS, ROOT, THREADS, WORK, checkpoint, gguf_file, llama_program

CHUNK_TOKENS = 256


def mixed_text() -> str:
    """Everyday and non-Latin prose and a licence, then Python's manual and Python code in turns."""
    own = [path.read_text() for path in [*sorted((ROOT / "tests/reference/texts").iterdir()), ROOT / "LICENSE"]]
    manual, code = re.sub(" +", " ", "".join(topics.values())), inspect.getsource(argparse)
    turns = [text[start : start + 4000] for start in range(0, 80_000, 4000) for text in (manual, code)]
    return "\n\n".join(own + turns)


def perplexity(model: Path, *flags: str | Path) -> str:
    command = [llama_program("llama-perplexity"), "--model", model, "--threads", THREADS, "--ctx-size", CHUNK_TOKENS]
    arguments = list(map(str, [*command, "--batch-size", CHUNK_TOKENS, *flags]))
    return subprocess.run(arguments, check=True, capture_output=True, text=True, errors="replace").stdout


def scored_chunks(logits: Path) -> list[tuple[int, ...]]:
    with logits.open("rb") as file:
        _, length, _, count = struct.unpack("<8s3i", file.read(20))
        return [struct.unpack(f"<{length}i", file.read(4 * length)) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run quality", description=__doc__)
    parser.add_argument("--model", choices=["135M", "360M", "1.7B"], default="360M")
    parser.add_argument("--chunks", type=int, default=80, help=f"of {CHUNK_TOKENS} tokens, whose second half counts")
    args = parser.parse_args()
    text, logits = WORK / "mixed.txt", WORK / "exact.logits"
    text.write_text(mixed_text())
    exact = gguf_file(args.model, "F16")
    perplexity(exact, "--file", text, "--chunks", str(args.chunks), "--kl-divergence-base", logits)
    example = ["cargo", "run", "--quiet", "--release", "--package", "tailrace-model", "--example", "divergence"]
    chunks = json.dumps(scored_chunks(logits)).encode()
    ours = json.loads(subprocess.check_output([*example, str(checkpoint(args.model))], input=chunks, cwd=ROOT))
    print(f"{args.model}, {ours['tokens']} tokens\n\n| Weights | Mean KL divergence | MB |\n|---|--:|--:|")
    for weights in ("int8", "int4"):
        (kind,) = PEERS[weights]
        peer = gguf_file(args.model, kind)
        report = perplexity(peer, "--kl-divergence-base", logits, "--kl-divergence")
        divergence = re.findall(r"Mean\s+KLD:\s+(\S+)", report)[0]
        print(f"| `{weights}` | {ours[weights]['divergence']:.6f} | {ours[weights]['bytes'] / 1e6:.0f} |")
        print(f"| {kind} | {divergence} | {sum(t.n_bytes for t in GGUFReader(peer).tensors) / 1e6:.0f} |", flush=True)
    logits.unlink()


if __name__ == "__main__":
    main()
