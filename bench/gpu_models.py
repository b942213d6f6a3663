"""The random models of `gpu.py`: their settings, and their checkpoints."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from gpu_rows import NotRun
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

Settings = dict[str, Any]

SMALL = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1000}
PLAIN = SMALL | {"intermediate_size": 704, "max_position_embeddings": 512}
GROUPED = PLAIN | {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"sliding_window": 100}
ALTERNATING = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 192,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 1.7,
}
EXPERT_GROUPS = SIGMOID_EXPERTS | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DELTA_NET = {
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 192,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
GEMMA4_EDGE = {
    "head_dim": 64,
    "global_head_dim": 128,
    "num_hidden_layers": 4,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 1000,
    "final_logit_softcapping": 30.0,
}
GRANITE_MAMBA = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 128,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 192,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
}
NEMOTRON_MAMBA = {
    "hybrid_override_pattern": "M-*E",
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 128,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 192,
}
# The names are transformers' model types. Between them, the families have every width of head that has a kernel.
FAMILIES: dict[str, Settings] = {
    "llama": GROUPED | {"head_dim": 128},
    "mistral": WINDOWED,
    "mixtral": GROUPED | EXPERTS,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "qwen3_moe": GROUPED | EXPERTS | {"moe_intermediate_size": 128},
    "phi3": GROUPED | {"hidden_size": 384},
    "gemma2": WINDOWED | {"head_dim": 256},
    "gemma3_text": WINDOWED | {"head_dim": 256, "sliding_window_pattern": 2},
    "gpt2": SMALL,
    "gptj": SMALL | {"rotary_dim": 16},
    "gpt_neox": PLAIN | {"hidden_size": 320},
    "qwen3_5_text": GROUPED | DELTA_NET,
    "qwen3_next": GROUPED | DELTA_NET | SHARED_EXPERT,
    "gpt_oss": WINDOWED | EXPERTS | {"head_dim": 64, "intermediate_size": 192, "swiglu_limit": 1.5},
    "gemma4_text": WINDOWED | GEMMA4_EDGE,
    "deepseek_v3": PLAIN | LATENT | EXPERT_GROUPS,
    "lfm2": GROUPED | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": GROUPED | EXPERTS | GRANITE_MAMBA | {"intermediate_size": 128},
    "nemotron_h": GROUPED | NEMOTRON_MAMBA | SIGMOID_EXPERTS,
    "olmo3": ALTERNATING,
    "glm4_moe": GROUPED | EXPERT_GROUPS | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True},
}


@dataclass(frozen=True)
class Recipe:
    family: str
    settings: Settings
    # The standard deviation of the logits. At 3, a few tokens hold most of the probability, as in a trained model.
    logit_gain: float = 1

    @property
    def is_mixture(self) -> bool:
        return "num_experts_per_tok" in self.settings


@dataclass(frozen=True)
class Shape:
    """A Llama that is timed and profiled, with the lengths of its requests in tokens."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    short_prompt: int = 32
    long_prompt: int = 2048
    answer: int = 128

    def recipe(self) -> Recipe:
        settings = {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 4096,
        }
        return Recipe("llama", settings, logit_gain=3)

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads

    @property
    def layer_weights(self) -> int:
        """The weights of all layers' matrices."""
        return self.layers * self.width * (2 * self.width + 2 * self.kv_width + 3 * self.mlp_width)

    @property
    def kv_bytes(self) -> int:
        """What a token's keys and values take in f16."""
        return self.layers * 2 * self.kv_width * 2

    def kv_cache(self, answer: int) -> str:
        """A `--kv-cache` that holds every stream's answer of this length, with room for partly filled blocks."""
        tokens = STREAMS * (self.short_prompt + answer + 32)
        return f"{tokens * self.kv_bytes // 2**20 + 64}MiB"


STREAMS = 64
SAMPLED = {"temperature": 1, "top_p": 0.9}
# These are Llama-2-13B, Llama-3-8B, Llama-3.2-1B for smaller GPUs, and one for trying the script under emulation.
SHAPES = {
    "13B": Shape(width=5120, mlp_width=13824, layers=40, heads=40, kv_heads=40, vocabulary=32000),
    "8B": Shape(width=4096, mlp_width=14336, layers=32, heads=32, kv_heads=8, vocabulary=128256),
    "1B": Shape(width=2048, mlp_width=8192, layers=16, heads=32, kv_heads=8, vocabulary=128256),
    "tiny": Shape(128, 256, layers=1, heads=2, kv_heads=1, vocabulary=300, short_prompt=4, long_prompt=80, answer=32),
}


def random_prompts(lengths: list[int], vocabulary: int, seed: int = 0) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocabulary, (length,), generator=generator).tolist() for length in lengths]


def randomise(model: Any, recipe: Recipe) -> None:
    """Transformers' own values would hide faults: its biases are 0, its gains 1, and its attention nearly even."""
    linear_weights = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Linear)}
    # These buffers are learned too.
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("_bias", "layer_scalar"))]
    for name, tensor in [*model.named_parameters(), *buffers]:
        if name.endswith("A_log"):
            # Some heads must remember for long, so that a wrong state shows.
            tensor.uniform_(-5, 1)
        elif "gemma4" in recipe.family and name.endswith(("q_norm.weight", "k_norm.weight")):
            # Gemma 4's scores are not scaled, so its queries and keys must be short.
            tensor.normal_(0.4, 0.05)
        elif tensor.dim() == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
        elif id(tensor) in linear_weights:
            # Each product keeps the size of its input, whatever its depth.
            gain = recipe.logit_gain if name == "lm_head.weight" else 1
            tensor.normal_(0, gain * tensor.shape[1] ** -0.5)
        else:
            tensor.normal_(0, 0.4 if "conv" in name else 0.06)


def write_model(recipe: Recipe, folder: Path, device: str = "cpu") -> Any:
    """Writes a checkpoint in bf16, with a tokenizer that has a word for each id, and returns the model."""
    if recipe.family not in CONFIG_MAPPING:
        raise NotRun(f"transformers {transformers.__version__} has no {recipe.family}")
    torch.manual_seed(0)
    special_tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(recipe.family, **copy.deepcopy(recipe.settings), **special_tokens)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    randomise(model, recipe)
    model.save_pretrained(folder, max_shard_size="4GB")
    words = {"type": "WordLevel", "vocab": {f"w{id}": id for id in range(config.vocab_size)}, "unk_token": "w0"}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    (folder / "tokenizer.json").write_text(json.dumps({"decoder": decoder, "model": words}))
    return model
