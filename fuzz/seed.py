"""Writes each fuzz target's first inputs, from the tests' own files.

usage: seed.py FOLDER
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

FUZZ = Path(__file__).resolve().parent
CRATES = FUZZ.parent / "crates"
MODELS = CRATES / "model/tests"
# Exact; the default, in two shards; int4; and int8 on the portable kernels. `options` in src/model.rs reads them.
VARIANTS = [1, 4, 3, 10]
MERGING_VARIANT = 241
NOT_SETTINGS = {"expected.json", "tokenizer.json"}
# From an endpoint; then from a local model: free, with a strict tool, and with a strict call demanded.
SYNTAX_OPTIONS = [0, 1, 9, 25]
FILE_SEPARATOR = b"\x1c"
SETTINGS = [
    "batchSize: 2\nresponseTimeout: 9\nhandler:\n  model_path: a\n"
    "  amp: bf16\n  tp_degree: 2\n  max_length: &a 5\n  b: *a\n",
    "engine=Python\noption.model_id=a/b\noption.dtype : fp16\n"
    "option.output_formatter=sse\n# c\noption.n_positions=\\\n 9\n",
]
BEARER_TOKEN = (
    b"sagemaker.amazonaws.com/?Action=CallWithBearerToken&X-Amz-Security-Token=a&X-Amz-Date=19700101T000000Z"
    b"&X-Amz-Credential=a%2F19700101%2Fus-east-1%2Fsagemaker%2Faws4_request&X-Amz-Expires=60&X-Amz-Signature=a&Version=1"
)


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def folders(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in MODELS.glob(pattern) if (path / "config.json").exists())


def tensors(path: Path) -> Json:
    """Each tensor's type, shape and first elements."""
    data = path.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:header_end])
    header.pop("__metadata__", None)
    described = {}
    for name, entry in header.items():
        start, end = (header_end + offset for offset in entry["data_offsets"])
        count = math.prod(entry["shape"])
        width = (end - start) // count
        # Indices and sizes are checked, so they are kept whole.
        is_list_of_integers = entry["dtype"] in ("I32", "I64") and len(entry["shape"]) == 1
        offsets = range(start, end if is_list_of_integers else start + width, width)
        elements = [int.from_bytes(data[offset : offset + width], "little") for offset in offsets]
        described[name] = [entry["dtype"], entry["shape"], elements]
    return described


def describe(folder: Path, variant: int) -> Json:
    """A folder, as `Described` in src/folder.rs reads it."""
    settings = [path for path in sorted(folder.rglob("*.json")) if path.name not in NOT_SETTINGS]
    return {
        "variant": variant,
        "settings": {str(path.relative_to(folder)): read_json(path) for path in settings},
        "weights": {str(path.relative_to(folder)): tensors(path) for path in sorted(folder.rglob("*.safetensors"))},
    }


def syntaxes() -> list[bytes]:
    replies = [syntax["reply"].encode() for syntax in read_json(FUZZ / "syntaxes.json")]
    return [bytes([index, options, 0]) + reply for index, reply in enumerate(replies) for options in SYNTAX_OPTIONS]


def adapters() -> list[bytes]:
    bases = {folder: f"tiny/{folder.name}" for folder in sorted((MODELS / "adapters").iterdir())}
    bases[MODELS / "vision/adapter/idefics3"] = "vision/idefics3"
    variants = [1, 4, MERGING_VARIANT]
    return [
        compact({"base": base, "adapter": describe(folder, it)}) for folder, base in bases.items() for it in variants
    ]


def gguf() -> list[bytes]:
    """A variant, and a file up to a little past its last tensor's name. The target makes up the data."""
    inputs = []
    for index, path in enumerate(sorted([*MODELS.glob("formats/gguf/*.gguf"), *MODELS.glob("mtp/*.gguf")])):
        data = path.read_bytes()
        last_name = max(name.end() for name in re.finditer(rb"blk\.\d+\.|\.weight", data))
        inputs.append(bytes([index % 4]) + data[: last_name + 96])
    return inputs


def compiled() -> list[bytes]:
    checkpoints = folders("compiled-1/*", "formats/quantized/*") + sorted(MODELS.glob("formats/gguf/[A-Z]*.gguf"))
    models = [(path, 0) for path in checkpoints] + [(MODELS / "tiny/qwen3_moe", it) for it in (1, 2, 3)]
    change = {"tensor": 3, "place_of": 3, "fields": {"checksum": ""}, "bytes": [[0, 0], [-1, 0]]}
    inputs = []
    for path, variant in models:
        model = {"model": str(path.relative_to(MODELS)), "variant": variant, "fields": {"format_version": 1}}
        inputs.append(model | {"changes": [change]})
    # These are refused as they stand. They give the fuzzer the words of a manifest.
    for layout in ("f32", "panel64-coded-4", "panel64-sections-64", "panel64-quads-int4-f16-32-zeros-reordered"):
        entry = {"layout": layout, "shape": [64, 32], "offset": 0, "bytes": 4096}
        fields = {"weights": "exact", "weights_file": "weights-exact.bin", "files": {"config.json": ""}}
        inputs += [inputs[0] | {"changes": [change | {"fields": entry}]}, inputs[0] | {"fields": fields}]
    return [compact(it) for it in inputs]


def dialects() -> list[bytes]:
    bodies = read_json(FUZZ / "bodies.json")
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}}
    lines = [compact({"custom_id": it, "method": "POST", "url": "/v1/embeddings", "body": usage}) for it in ("a", 1)]
    result = {"id": "batch_req_" + "0" * 32, "custom_id": "a", "response": None, "error": {"code": "a", "message": "b"}}
    files = [
        b"\r\n\n".join(lines),
        b"\n".join(lines).decode().encode("utf-16"),
        lines[0] + FILE_SEPARATOR + compact(result) + b"\n" + compact(result)[:30],
    ]
    return [*map(compact, bodies), b"plain text", BEARER_TOKEN, *(FILE_SEPARATOR + file for file in files)]


def framings() -> list[bytes]:
    streams, frames = (read_json(CRATES / f"wire/tests/vectors/{it}.json") for it in ("streams", "eventstream"))
    plain = ["".join(part.get("text", "") for part in stream["parts"]).encode() for stream in streams]
    newer = [b"\n".join(map(compact, records)) for records in read_json(FUZZ / "replies.json")]
    return plain + newer + [bytes.fromhex(vector["hex"]) for vector in frames["vectors"]]


def seeds() -> dict[str, list[bytes]]:
    pickles = [path for path in (MODELS / "formats/pickles").glob("*/*.bin") if path.is_file()]
    families = folders("tiny/*", "embedders/*", "vision/*")
    return {
        "syntaxes": syntaxes(),
        "quantised": [compact(describe(folder, it)) for folder in folders("formats/quantized/*") for it in VARIANTS],
        "adapters": adapters(),
        "dialects": dialects(),
        "framings": framings(),
        "pickle": [path.read_bytes() for path in pickles],
        "gguf": gguf(),
        "compiled": compiled(),
        "configs": [compact(describe(folder, 1)) for folder in families] + [it.encode() for it in SETTINGS],
    }


if __name__ == "__main__":
    for target, inputs in seeds().items():
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for index, data in enumerate(inputs):
            (folder / f"seed-{index}").write_bytes(data)
