"""Reading Paddle's own `dist.Strategy` and `auto.Strategy`, without importing Paddle."""

from collections.abc import Mapping
from typing import Any

# dist.Strategy has a switch for each of two fusions.
FUSION_SWITCHES = {"gemm_epilogue": "fused_gemm_epilogue_pass", "dropout_add": "fused_dropout_add_pass"}
NEEDS_FULL_GRAPH = "false asks for an eager loop; remove it, as calls that cannot be compiled run eagerly by themselves"
_BOOKKEEPING = ("category", "config_dict")


def is_paddles(config: object) -> bool:
    return any(kind.__name__ == "Strategy" and kind.__module__.startswith("paddle.") for kind in type(config).__mro__)


def settings_of(config: object, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those that differ from `defaults`. An attribute that Paddle would not read is kept, so that it is refused."""
    found = {name.lstrip("_"): value for name, value in vars(config).items() if name.lstrip("_") not in _BOOKKEEPING}
    if fusions := [name for switch, name in FUSION_SWITCHES.items() if found.pop(switch, False)]:
        found["fused_passes_list"] = [*found.get("fused_passes_list", ()), *fusions]
    for name, value in found.items():
        if isinstance(defaults.get(name), Mapping) and hasattr(value, "__dict__"):
            found[name] = settings_of(value, defaults[name]) or defaults[name]
    return {name: value for name, value in found.items() if name not in defaults or value != defaults[name]}
