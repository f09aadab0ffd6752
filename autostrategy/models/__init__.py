"""The bundled models: ordinary one-device layers, looked up by name without importing Paddle."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

from autostrategy.errors import ModelError
from autostrategy.models.llama_variant import Experts, LlamaVariant
from autostrategy.models.recipes import GPTRecipe, LlamaRecipe, MLPRecipe, Recipe, ResNetRecipe

__all__ = ["MODELS", "Recipe", "recipe"]

# GPT-2's 50,257 tokens, padded to a multiple of 128 as is usual, so that the table splits evenly.
_VOCAB = 50304

# fmt: off
_RECIPES = [
    GPTRecipe(name="gpt-tiny", vocab=256, width=256, heads=4, layers=4,
              batch_size=16, seq_len=128, learning_rate=4e-4),
    GPTRecipe(name="gpt2", vocab=_VOCAB, width=768, heads=12, layers=12,
              batch_size=8, seq_len=1024, learning_rate=3e-4),
    GPTRecipe(name="gpt3-1.3b", vocab=_VOCAB, width=2048, heads=16, layers=24,
              batch_size=512, seq_len=2048, learning_rate=2e-4),
    GPTRecipe(name="gpt3-6.7b", vocab=_VOCAB, width=4096, heads=32, layers=32,
              batch_size=512, seq_len=2048, learning_rate=1.2e-4),
    GPTRecipe(name="gpt3-175b", vocab=_VOCAB, width=12288, heads=96, layers=96,
              batch_size=512, seq_len=2048, learning_rate=6e-5),
    LlamaRecipe(name="llama-tiny", vocab=256, width=256, heads=4, kv_heads=2, layers=4, hidden=688,
                batch_size=16, seq_len=128, learning_rate=4e-4),
    LlamaRecipe(name="moe-tiny", vocab=256, width=256, heads=4, kv_heads=2, layers=4, hidden=688,
                variant=LlamaVariant(experts=Experts(number=8, chosen=2, hidden=688)),
                batch_size=16, seq_len=128, learning_rate=4e-4),
    MLPRecipe(name="mlp", width=2048, layers=8, batch_size=32, learning_rate=2e-4),
    ResNetRecipe(name="resnet18", classes=10, side=32, batch_size=32, learning_rate=1e-3),
]
# fmt: on

MODELS: dict[str, Recipe] = {each.name: each for each in _RECIPES}


def recipe(name: str) -> Recipe:
    """The bundled model called `name`, or else the model of the Hugging Face `config.json` or folder at that path."""
    if name in MODELS:
        return MODELS[name]
    path = os.path.expanduser(name)
    if os.path.exists(path) or os.sep in name or name.endswith(".json"):
        from autostrategy.models.hugging_face import read_recipe

        return read_recipe(Path(path))
    near = " or ".join(f'"{each}"' for each in difflib.get_close_matches(name.lower(), MODELS, n=2))
    hint = f"did you mean {near}? The" if near else "the"
    raise ModelError(
        f'unknown model "{name}"; {hint} bundled models are {", ".join(MODELS)}, or give the path of a config.json'
    )
