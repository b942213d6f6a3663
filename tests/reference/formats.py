"""Writes tiny checkpoints in the other formats, each with the program that users write it with.

usage: formats.py [NAME...]
(pip install torch transformers sentencepiece protobuf gguf; run `bench/run` once for llama.cpp)
"""

import hashlib
import io
import json
import re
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
from safetensors.torch import load_file, save_file
from tiny import GEMMA, GROUPED, LLAMA3, MODELS, NEMOTRON, TINY, VOCABULARY, YARN, Settings, expected, random_model
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
BENCH = HERE.parents[1] / "target/bench"
FORMATS = TINY.with_name("formats")
GGUFS = FORMATS / "gguf"


def changed(name: str, **changes: object) -> Settings:
    """A tiny checkpoint's settings, with these changes to those of its text model."""
    settings = MODELS[name]
    return settings | ({"text_config": settings["text_config"] | changes} if "text_config" in settings else changes)


# The converter wants Mamba's heads to add up to a multiple of 64.
MAMBA_OF_64 = {"mamba_num_heads": 4, "mamba_head_dim": 16}
# GGUF cannot say all that the tiny checkpoints have. A name says the model type, up to any hyphen.
CONVERTED: dict[str, Settings] = {
    "llama": GROUPED | LLAMA3,
    "mixtral": MODELS["mixtral"],
    "qwen2": MODELS["qwen2"] | {"use_sliding_window": False},
    "qwen3": MODELS["qwen3"],
    "qwen3_moe": MODELS["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True},
    "phi3": MODELS["phi3"],
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "hidden_size": 16, "intermediate_size": 16},
    "qwen3_next": changed("qwen3_next", norm_topk_prob=True, mlp_only_layers=[], linear_value_head_dim=8),
    "qwen3_5": changed("qwen3_5", linear_value_head_dim=8),
    "qwen3_5_moe": changed("qwen3_5_moe", linear_value_head_dim=8),
    "gemma4_text-experts": changed("gemma4_text-experts", vocab_size_per_layer_input=VOCABULARY),
    "gpt_oss": changed("gpt_oss", swiglu_limit=7.0, rope_parameters=YARN["rope_parameters"] | {"truncate": False}),
    "smollm3": changed("smollm3", intermediate_size=40, use_sliding_window=False, sliding_window=None),
    "granitemoehybrid": changed("granitemoehybrid", mamba_d_head=16),
    "granitemoehybrid-dense": changed(
        "granitemoehybrid",
        layer_types=["attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        position_embedding_type="rope",
        mamba_d_head=16,
    ),
    "nemotron_h": changed("nemotron_h", **MAMBA_OF_64, hybrid_override_pattern="ME*EM"),
    "nemotron_h-dense": GROUPED | NEMOTRON | MAMBA_OF_64 | {"hybrid_override_pattern": "M-*-"},
    "ministral3": changed("ministral3", sliding_window=None),
    "lfm2": changed("lfm2", conv_bias=False, hidden_size=32),
    "lfm2_moe": changed("lfm2_moe", routed_scaling_factor=1.0),
    "glm4_moe_lite": changed("glm4_moe_lite", rope_interleave=True),
    "deepseek_v3": changed(
        "deepseek_v3", rope_parameters=MODELS["deepseek_v3"]["rope_parameters"] | {"mscale": 0.7}, attention_bias=False
    ),
}
UNCHANGED = ["qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_unified", "granite", "olmo2", "olmo3", "mistral3", "lfm3"]
UNCHANGED += ["glm4_moe"]
CONVERTED |= {name: MODELS[name] for name in UNCHANGED}
# The tiny checkpoints have no prediction head, though their configs may count one.
WITHOUT_HEAD = ("qwen3_5", "qwen3_next", "glm4_moe", "nemotron_h")
# The K types need a depth of 256. The quantiser gives the shallower matrices the small types.
DEEP = GROUPED | {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
DEEP |= {"head_dim": 16, "intermediate_size": 32, "tie_word_embeddings": True}
QUANTISED = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_1", "Q8_0", "IQ4_XS", "MXFP4_MOE"]
# The last would otherwise be for experts alone.
QUANTISER_FLAGS = {"MXFP4_MOE": ["--tensor-type", "ffn_(gate|up|down)=mxfp4"]}
# The converter takes only the byte-level vocabularies that it knows, so every family gets SentencePiece.
CONVERTER = """
import convert_hf_to_gguf
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def with_sentencepiece(self, vocab_only):
    self.set_vocab = self._set_vocab_sentencepiece
    prepare(self, vocab_only)
TextModel.prepare_metadata = with_sentencepiece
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


def as_published(kind: str, folder: Path) -> None:
    """The converter knows checkpoints as their makers wrote them, and transformers saves some of them otherwise."""
    config = json.loads((folder / "config.json").read_text())
    if kind == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in name else "mamba" for name in config["layer_types"]]
    if kind == "nemotron_h" and "moe" not in config["layers_block_type"]:
        # Without a type, transformers cannot load the config and put the experts' defaults back.
        config = {key: value for key, value in config.items() if not re.search("expert|moe_|model_type", key)}
        config["hybrid_override_pattern"] = CONVERTED["nemotron_h-dense"]["hybrid_override_pattern"]
        config["num_hidden_layers"] = len(config.pop("layers_block_type"))
    if kind == "glm4_moe_lite":
        config["first_k_dense_replace"] = config["mlp_layer_types"].count("dense")
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        experts = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors | experts, folder / "model.safetensors")


def convert(kind: str, settings: Settings, target: Path) -> Settings:
    """Returns the logits of the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(kind, settings).to(torch.bfloat16)
        model.save_pretrained(folder)
        logits = expected(type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager"))
        as_published(kind, Path(folder))
        run_converter(Path(folder), target, ["--no-mtp"] if kind.startswith(WITHOUT_HEAD) else [])
        return logits


def run_converter(folder: Path, target: Path, flags: list[str]) -> None:
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(VOCABULARY))
    (llama_cpp,) = BENCH.glob("*/vendor/llama.cpp")
    arguments = [str(folder), "--outtype", "bf16", "--outfile", str(target), "--model-name", "tiny", *flags]
    subprocess.run([sys.executable, "-c", CONVERTER, *arguments], check=True, cwd=llama_cpp)


def write_mxfp4() -> None:
    """gpt-oss as it is published, from the checkpoint that `quantized.py` writes."""
    checkpoint = FORMATS / "quantized/mxfp4-experts"
    with tempfile.TemporaryDirectory() as folder:
        run_converter(Path(shutil.copytree(checkpoint, folder, dirs_exist_ok=True)), GGUFS / "gpt_oss-mxfp4.gguf", [])
    logits = json.loads((checkpoint / "expected.json").read_text())
    del logits["decoded"]
    (GGUFS / "gpt_oss-mxfp4.json").write_text(json.dumps(logits) + "\n")


def write_converted(name: str) -> None:
    logits = convert(name.split("-")[0], CONVERTED[name], GGUFS / f"{name}.gguf")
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
    writers |= {"gpt_oss-mxfp4": write_mxfp4, "split": write_split, "pickles": write_pickles}
    for wanted in sys.argv[1:] or writers:
        writers[wanted]()
