"""The models of the speed benchmark: bundled ones, and the same at other sizes."""

from dataclasses import replace

from autostrategy.models import recipe
from autostrategy.models.llama_variant import LlamaVariant

_SMOLLM2 = {"vocab": 49152, "width": 576, "heads": 9, "kv_heads": 3, "layers": 30, "hidden": 1536}
_SMOLLM2 |= {"batch_size": 2, "seq_len": 256, "variant": LlamaVariant(tied=True, rotary_base=1e5, eps=1e-5)}
_RESIZED = {
    "gpt-768": ("gpt-tiny", {"vocab": 8192, "width": 768, "heads": 12, "batch_size": 4, "seq_len": 512}),
    "smollm2-135m": ("llama-tiny", _SMOLLM2),
    "resnet18-128": ("resnet18", {"side": 128}),
}


def workload(name):
    """Its recipe, which keeps the name of the bundled model."""
    bundled, sizes = _RESIZED.get(name, (name, {}))
    return replace(recipe(bundled), **sizes)
