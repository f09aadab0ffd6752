"""Optimizers, schedules and clipping belong to the script. These notes give the Paddle code for them."""

from collections.abc import Iterable, Mapping
from typing import Any

from autostrategy.strategy.convert import code, schedules
from autostrategy.strategy.convert.code import Number
from autostrategy.strategy.convert.conversion import Conversion, is_auto

_ADAM = "beta1 beta2 epsilon weight_decay"
# The arguments that each Paddle class has for a config's settings. All take grad_clip too.
_ARGUMENTS = {
    "Adam": f"{_ADAM} lazy_mode",
    "AdamW": f"{_ADAM} lazy_mode apply_decay_param_fun",
    "Adamax": _ADAM,
    "Lamb": _ADAM,
    "SGD": "weight_decay",
    "Momentum": "momentum use_nesterov weight_decay",
    "Adagrad": "epsilon weight_decay",
    "Adadelta": "rho epsilon weight_decay",
    "RMSProp": "rho epsilon momentum centered weight_decay",
}
_FRACTIONS, _AMOUNTS = ("beta1", "beta2", "rho"), ("epsilon", "momentum", "weight_decay")
_SWITCHES = ("use_nesterov", "lazy_mode", "centered")
PADDLE_SETTINGS = (*_FRACTIONS, *_AMOUNTS, *_SWITCHES)


def settings(config: Conversion, block: str) -> dict[str, Any]:
    """The settings in `block` that have Paddle's own names."""
    found = {name: code.real(config, f"{block}.{name}", below=1) for name in _FRACTIONS}
    found |= {name: code.real(config, f"{block}.{name}") for name in _AMOUNTS}
    return found | {name: code.flag(config, f"{block}.{name}") or None for name in _SWITCHES}


def others(config: Conversion, block: str, understood: Iterable[str]) -> list[str]:
    """The keys in `block` that are not `understood` and have a value."""
    node = config.peek(block)
    entries = node.value if node and isinstance(node.value, dict) else {}
    return [name for name, child in entries.items() if name not in understood and child.value not in (None, False)]


def regularizer(kind: str, norm: Any, factor: Number) -> Number | None:
    """The `weight_decay` of the optimizer `kind` for an L1 or L2 penalty, if it can take one."""
    norm = str(norm).removesuffix("Decay")
    if kind.lower() in ("adamw", "lamb"):  # these take only a number
        return factor if norm == "L2" else None
    return f"paddle.regularizer.{norm}Decay({factor})" if norm in ("L1", "L2") else None


def decay_except(words: Iterable[str], vectors: bool = False, within: str = "name") -> str | None:
    """AdamW's `apply_decay_param_fun` that spares `vectors` and the weights whose names hold one of `words`."""
    tests = [f"{word!r} not in {within}" for word in words] + ["p.ndim != 1"] * vectors
    chosen = f"{{p.name for name, p in model.named_parameters() if {' and '.join(tests)}}}"
    return f"{chosen}.__contains__" if tests else None


def optimizer(
    config: Conversion,
    keys: str,
    kind: str,
    rate: Number,
    values: Mapping[str, Any],
    left_out: Iterable[str] = (),
    but: str = "",
) -> None:
    """`values` are by argument, `left_out` names the settings not among them, and `but` says what else differs."""
    lead = "not applied, as the script's optimizer is the one that trains"
    name = next((name for name in _ARGUMENTS if name.lower() == kind.lower()), None)
    if name is None:
        why = f"Paddle has no {kind}" if kind else "it names none"
        config.say(keys, f"{lead}; {why}, so choose a class from paddle.optimizer")
        return
    taken = [*_ARGUMENTS[name].split(), "grad_clip"]
    named = [f"{key}={values[key]}" for key in taken if values.get(key) is not None]
    if name == "Lamb":
        named = [f"lamb_{item}" if item.startswith("weight_decay") else item for item in named]
    if missing := [*left_out, *(key for key, value in values.items() if value and key not in taken)]:
        but = ", and ".join(filter(None, [but, f"the line leaves out {', '.join(missing)}"]))
    arguments = ", ".join([f"learning_rate={rate}", *named, "parameters=model.parameters()"])
    _write(config, keys, f"{lead}{but and f' ({but})'}", f"optimizer = paddle.optimizer.{name}({arguments})")


def schedule(config: Conversion, keys: str, scheduler: str | None) -> None:
    lead = "not applied, as the learning rate is the script's"
    if scheduler:
        _write(config, keys, lead, f"scheduler = {scheduler}")
    else:
        config.say(keys, f"{lead}; build the schedule from {schedules.LR}, whose LambdaDecay takes any")


def clipping(config: Conversion, key: str, default: float = 0) -> str | None:
    """The code that clips by the global norm at `key`, which is a number or else refused."""
    if code.given(config, key) is False:
        return None
    norm: Any = "max_norm" if is_auto(config.node(key)) else config.read(key, float, default)
    return clip(config, key, "GlobalNorm", norm) if norm == "max_norm" or norm > 0 else None


def clip(config: Conversion, key: str, by: str, limit: Number | None) -> str | None:
    """The code of Paddle's ClipGradBy`by`, which is also noted at `key`; None without a `limit`."""
    if not limit:
        return None
    call = f"paddle.nn.ClipGradBy{by}({limit})"
    config.say(key, f"not applied, as clipping is the optimizer's; {code.preparation(call)}pass it: grad_clip={call}")
    return call


def _write(config: Conversion, keys: str, lead: str, line: str) -> None:
    config.say(keys, f"{lead}; {code.preparation(line)}write: {line}")
