"""Write the expected values of the tests, with transformers (pip install torch transformers).

usage: make.py tiny | real

tiny: small random checkpoints and their f32 logits, in crates/model/tests/tiny/.
real: SmolLM2's token log-probabilities and greedy answers in f32, and the error that
      transformers itself makes in bf16, in tests/reference/.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
TINY = HERE.parents[1] / "crates/model/tests/tiny"
PROMPT = "Today the weather is really nice and I am planning on"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "rope_theta": 700.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY_MODELS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "bf16-tied": (torch.bfloat16, {"tie_word_embeddings": True, "rope_parameters": LINEAR_ROPE}),
    "f16-sharded": (torch.float16, {"num_key_value_heads": 6, "rope_parameters": LLAMA3_ROPE}),
    "f32-biased": (torch.float32, {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
}


def write_tiny(name: str, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    shape: dict[str, Any] = {
        "vocab_size": 70,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    model = LlamaForCausalLM(LlamaConfig(**shape | settings))
    for parameter_name, parameter in model.named_parameters():
        # Large enough that a wrong rotation or mask shows.
        parameter.normal_(1.0 if "norm" in parameter_name else 0.0, 0.2)
    model.to(dtype).save_pretrained(TINY / name, max_shard_size="60KB" if "sharded" in name else "1GB")
    (TINY / name / "generation_config.json").unlink()

    model = LlamaForCausalLM.from_pretrained(TINY / name, dtype=torch.float32)
    tokens = torch.randint(70, (300,))
    logits = model(tokens[None]).logits[0]
    rows = {position: rounded(logits[position]) for position in (0, 1, 15, 16, 36, 64, 255, 256, 299)}
    (TINY / name / "expected.json").write_text(json.dumps({"tokens": tokens.tolist(), "logits": rows}) + "\n")


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def score(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens])
    logprobs: torch.Tensor = model(ids).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def write_real(name: str) -> None:
    model_id = f"HuggingFaceTB/{name}"
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    exact, rough = (AutoModelForCausalLM.from_pretrained(model_id, dtype=d) for d in (torch.float32, torch.bfloat16))
    texts = {}
    for path in sorted((HERE / "texts").iterdir()):
        tokens = tokenizer(path.read_text()).input_ids
        logprobs = score(exact, tokens)
        error = (score(rough, tokens) - logprobs).abs().mean().item()
        texts[path.stem] = {"logprobs": rounded(logprobs), "bf16_error": round(error, 5)}

    def greedy(tokens: list[int]) -> dict[str, Any]:
        new = exact.generate(torch.tensor([tokens]), max_new_tokens=100, do_sample=False)[0, len(tokens) :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        return {"prompt_ids": tokens, "ids": new.tolist(), "text": text}

    chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = {
        "texts": texts,
        "completion": {"prompt": PROMPT, **greedy(tokenizer(PROMPT).input_ids)},
        "chat": {"messages": CHAT, **greedy(chat_ids)},
    }
    (HERE / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:] == ["tiny"]:
        for tiny_name, (tiny_dtype, tiny_settings) in TINY_MODELS.items():
            write_tiny(tiny_name, tiny_dtype, tiny_settings)
    elif sys.argv[1:] == ["real"]:
        write_real("SmolLM2-135M-Instruct")
        write_real("SmolLM2-360M-Instruct")
    else:
        sys.exit(__doc__)
