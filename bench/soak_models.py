"""The models that the soak serves: a small hybrid with random weights, its LoRA adapters and a real embedding model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from adapters import write_adapters
from families import Shape, random_model
from safetensors.torch import load_file, save_file

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# As in Qwen3.5, three layers of every four are recurrent.
HYBRID: Shape = (
    "qwen3_5_text",
    {
        "vocab_size": 49152,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        # With tied embeddings, a random model repeats its last token whatever came before.
        "tie_word_embeddings": False,
    },
)
# The recurrent state then loses about 1% at each token.
LOG_DECAY_RATE = -4.0


def lengthen_memory(folder: Path) -> None:
    """A random model's recurrent state halves at each token, so a wrongly restored state would change no answer."""
    tensors: dict[str, torch.Tensor] = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.fill_(LOG_DECAY_RATE)
    # The shards become one file, because their index lacks the metadata that transformers requires.
    (folder / "model.safetensors.index.json").unlink()
    save_file(tensors, folder / "model.safetensors")


@contextmanager
def hybrid_with_adapters() -> Iterator[tuple[Path, list[Path]]]:
    """Yields the folders of the model and of its adapters."""
    with random_model(HYBRID, "soak") as model:
        lengthen_memory(model)
        with torch.no_grad():
            adapters = write_adapters(model, "soak")
        try:
            yield model, adapters
        finally:
            for adapter in adapters:
                shutil.rmtree(adapter)
