"""Writes a small random checkpoint of each family, and its logits in f32, with transformers.

usage: tiny.py [NAME...]   (pip install torch transformers)
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

TINY = Path(__file__).parents[2] / "crates/model/tests/tiny"
VOCABULARY, TOKENS = 70, 300
POSITIONS = (0, 1, 15, 16, 36, 64, 255, 256, 299)

Settings = dict[str, Any]


def rope(kind: str, theta: float, **settings: Any) -> Settings:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


TRAINED = {"original_max_position_embeddings": 64}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
PLAIN = SHAPE | {"intermediate_size": 40}
GROUPED = PLAIN | {"num_key_value_heads": 2}
LLAMA = GROUPED | {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 6}
LLAMA3 = rope("llama3", 700.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)
LONG = rope("longrope", 300.0, short_factor=[1.0, 1.1, 1.3], long_factor=[1.5, 3.0, 7.0], partial_rotary_factor=0.75)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = GROUPED | {"head_dim": 12, "sliding_window": 20, "query_pre_attn_scalar": 12}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5}
HYBRID = {"hidden_size": 72, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LABELS = {"id2label": {0: "low", 1: "middle", 2: "high"}}

# A name says the model type, unless it is a Llama.
MODELS: dict[str, Settings] = {
    "bf16-tied": LLAMA | rope("linear", 500.0, factor=2.0) | {"tie_word_embeddings": True},
    "f16-sharded": LLAMA | LLAMA3 | {"num_key_value_heads": 6},
    "f32-biased": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 10},
    "bf16-yarn": GROUPED | rope("yarn", 200.0, factor=8.0, beta_fast=4.0, **TRAINED),
    "mistral": GROUPED | {"sliding_window": 37},
    "mixtral": GROUPED | EXPERTS | {"intermediate_size": 24},
    "qwen2": GROUPED | QWEN_WINDOW | rope("yarn", 400.0, factor=8.0, **TRAINED),
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": GROUPED | EXPERTS | {"head_dim": 8, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "phi3": GROUPED | TRAINED | LONG | {"sliding_window": 270},
    "granite": GROUPED | GRANITE | {"attention_bias": True, "mlp_bias": True},
    "olmo2": GROUPED | {"attention_bias": True},
    "lfm2": GROUPED | HYBRID | {"intermediate_size": 50, "block_multiple_of": 8, "conv_bias": True},
    "gemma2": GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE},
    "gpt2": SHAPE | {"n_inner": 40, "scale_attn_by_inverse_layer_idx": True},
    "gptj": SHAPE | {"n_inner": 40, "rotary_dim": 6},
    "gpt_neox": PLAIN | rope("default", 100.0, partial_rotary_factor=0.5),
    "bert": PLAIN | LABELS | {"max_position_embeddings": TOKENS},
    "roberta": PLAIN | LABELS | {"max_position_embeddings": TOKENS + 2, "pad_token_id": 1},
    "distilbert": SHAPE | LABELS | {"max_position_embeddings": TOKENS, "hidden_dim": 40},
}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def random_model(kind: str, settings: Settings) -> Any:
    torch.manual_seed(0)
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **{"vocab_size": VOCABULARY} | special | settings)
    model = (AutoModelForSequenceClassification if "id2label" in settings else AutoModelForCausalLM).from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight") and "gemma" not in kind
        # Large enough that a wrong rotation or mask shows.
        is_small = config.hidden_size < 64 or parameter.dim() == 3
        parameter.normal_(float(is_gain), 0.2 if is_small else 0.06)
    return model


def expected(model: Any) -> Settings:
    """A classifier's logits are for the text that ends at each position."""
    if hasattr(model, "classifier"):
        # RoBERTa gives its padding token, 1, no position.
        tokens = torch.randint(2, VOCABULARY, (TOKENS,))
        rows = {position: rounded(model(tokens[None, : position + 1]).logits[0]) for position in POSITIONS}
    else:
        tokens = torch.randint(VOCABULARY, (TOKENS,))
        logits = model(tokens[None], use_cache=False).logits[0]
        rows = {position: rounded(logits[position]) for position in POSITIONS}
    return {"tokens": tokens.tolist(), "logits": rows}


def write(name: str, settings: Settings) -> None:
    dtype, folder = DTYPES.get(name.split("-")[0]), TINY / name
    model = random_model("llama" if dtype else name, settings).to(dtype or torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="60KB" if "sharded" in name else "1GB")
    (folder / "generation_config.json").unlink(missing_ok=True)
    # Only this implementation caps Gemma's scores.
    model = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    (folder / "expected.json").write_text(json.dumps(expected(model)) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for tiny_name in sys.argv[1:] or MODELS:
        write(tiny_name, MODELS[tiny_name])
