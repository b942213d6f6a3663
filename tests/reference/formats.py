"""Writes tiny checkpoints in the other formats, each with the program that users write it with.

usage: formats.py [NAME...]
(pip install torch transformers sentencepiece protobuf gguf; run `bench/run` once for llama.cpp)
"""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import sentencepiece
import torch
from tiny import GEMMA, GROUPED, LLAMA3, MODELS, TINY, VOCABULARY, Settings, expected, random_model
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
BENCH = HERE.parents[1] / "target/bench"
FORMATS = TINY.with_name("formats")
GGUFS = FORMATS / "gguf"

# GGUF cannot say all that the tiny checkpoints have.
CONVERTED: dict[str, Settings] = {
    "llama": GROUPED | LLAMA3,
    "mixtral": MODELS["mixtral"],
    "qwen2": MODELS["qwen2"] | {"use_sliding_window": False},
    "qwen3": MODELS["qwen3"],
    "qwen3_moe": MODELS["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True},
    "phi3": MODELS["phi3"],
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "hidden_size": 16, "intermediate_size": 16},
}
# The K types need a depth of 256. The quantiser gives the shallower matrices the small types.
DEEP = GROUPED | {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
DEEP |= {"head_dim": 16, "intermediate_size": 32, "tie_word_embeddings": True}
QUANTISED = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_1", "Q8_0", "IQ4_XS", "MXFP4_MOE"]
# The last would otherwise be for experts alone.
QUANTISER_FLAGS = {"MXFP4_MOE": ["--tensor-type", "ffn_(gate|up|down)=mxfp4"]}
# The converter takes only the byte-level vocabularies that it knows, so every family gets SentencePiece.
CONVERTER = """
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel._set_vocab_gpt2 = conversion.base.TextModel._set_vocab_sentencepiece
convert_hf_to_gguf.main()
"""


def write_pickles() -> None:
    """The Llama `bf16-tied`, saved in each way that PyTorch has had."""
    model = AutoModelForCausalLM.from_pretrained(TINY / "bf16-tied")
    state, folder = model.state_dict(), FORMATS / "pickles"
    shutil.rmtree(folder, ignore_errors=True)
    # Buffers that are no weights, a parameter, a view into a larger storage, and one whose rows are not together.
    state["model.layers.0.self_attn.bias"] = torch.ones(4, 4, dtype=torch.bool).tril()
    state["model.layers.0.self_attn.masked_bias"] = torch.tensor(-1e9)
    state["model.norm.weight"] = model.model.norm.weight
    query, key = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qk")
    state[query] = state[query].T.contiguous().T
    state[key] = torch.cat([state[key], state[key]], dim=1)[:, 48:]
    for name in ("whole", "legacy", "sharded"):
        (folder / name).mkdir(parents=True)
    torch.save(state, folder / "whole/pytorch_model.bin")
    torch.save(state, folder / "legacy/pytorch_model.bin", _use_new_zipfile_serialization=False)

    files = {name: f"pytorch_model-0000{1 + ('layers.0' in name)}-of-00002.bin" for name in state}
    for file, protocol in zip(sorted(set(files.values())), (2, 4), strict=True):
        shard = OrderedDict((name, tensor) for name, tensor in state.items() if files[name] == file)
        torch.save(shard, folder / "sharded" / file, pickle_protocol=protocol)
    (folder / "sharded/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))

    split = folder / "split/pytorch_model.bin"
    split.mkdir(parents=True)
    files = {name: f"p{index}.{name}" for index, name in enumerate(state) if "embed_tokens" not in name}
    for name, file in files.items():
        torch.save(state[name], split / file)
    (split / "key_to_filename.json").write_text(json.dumps(files))


def train_sentencepiece(size: int, **settings: object) -> bytes:
    model, lines = io.BytesIO(), (HERE / "texts/long.txt").read_text().splitlines()
    plain = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=size, minloglevel=2, **plain | settings
    )
    return model.getvalue()


def convert(kind: str, settings: Settings, target: Path) -> Settings:
    """Returns the logits of the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(kind, settings).to(torch.bfloat16)
        model.save_pretrained(folder)
        Path(folder, "tokenizer.model").write_bytes(train_sentencepiece(VOCABULARY))
        (llama_cpp,) = BENCH.glob("*/vendor/llama.cpp")
        arguments = [folder, "--outtype", "bf16", "--outfile", str(target), "--model-name", "tiny"]
        subprocess.run([sys.executable, "-c", CONVERTER, *arguments], check=True, cwd=llama_cpp)
        return expected(type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager"))


def write_converted(name: str) -> None:
    logits = convert(name, CONVERTED[name], GGUFS / f"{name}.gguf")
    (GGUFS / f"{name}.json").write_text(json.dumps(logits) + "\n")


def write_quantised(kind: str) -> None:
    path, listing = GGUFS / f"{kind}.gguf", GGUFS / "decoded.json"
    with tempfile.TemporaryDirectory() as folder:
        convert("llama", DEEP, deep := Path(folder, "deep.gguf"))
        subprocess.run(
            [BENCH / "build/bin/llama-quantize", *QUANTISER_FLAGS.get(kind, []), deep, path, kind], check=True
        )
    digests = {tensor.name: digest(tensor) for tensor in gguf.GGUFReader(path).tensors}
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {kind: digests}, indent=1) + "\n")


def write_split() -> None:
    """`Q8_0.gguf` in two parts."""
    (GGUFS / "split").mkdir(exist_ok=True)
    whole = gguf.GGUFReader(GGUFS / "Q8_0.gguf")
    writer = gguf.GGUFWriter(GGUFS / "split/tiny-Q8_0.gguf", "llama", split_max_tensors=6)
    for key, field in whole.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def digest(tensor: gguf.ReaderTensor) -> str:
    """Its type, and the start of the SHA-256 of its values. Adding zero makes -0 into 0."""
    values = gguf.dequantize(tensor.data, tensor.tensor_type).astype("<f4") + 0.0
    return f"{tensor.tensor_type.name} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    writers: dict[str, Callable[[], None]] = {name: partial(write_converted, name) for name in CONVERTED}
    writers |= {kind: partial(write_quantised, kind) for kind in QUANTISED}
    writers |= {"split": write_split, "pickles": write_pickles}
    for wanted in sys.argv[1:] or writers:
        writers[wanted]()
