"""The YAML of PaddleClas, PaddleOCR and PaddleDetection: data parallelism, with mixed precision by GradScaler."""

import re
from typing import Literal

from autostrategy.strategy.convert import code, common, detection_script, vision_script
from autostrategy.strategy.convert.conversion import Conversion, Count

_LISTS = ("custom_white_list", "custom_black_list")
# Where each library keeps the amp section's fields.
_AMP_BLOCK = {
    "level": "AMP.level",
    "dtype": "AMP.dtype",
    "init_loss_scaling": "AMP.scale_loss",
    "use_dynamic_loss_scaling": "AMP.use_dynamic_loss_scaling",
    "use_promote": "AMP.use_promote",
    **{name: f"AMP.{name}" for name in _LISTS},
}
_OCR_AMP = {
    "level": "Global.amp_level",
    "dtype": "Global.amp_dtype",
    "init_loss_scaling": "Global.scale_loss",
    "use_dynamic_loss_scaling": "Global.use_dynamic_loss_scaling",
    **{name: f"Global.amp_{name}" for name in _LISTS},
}
_DETECTION_AMP = {
    "level": "amp_level",
    "init_loss_scaling": "init_loss_scaling",
    "use_master_grad": "master_grad",
    **{name: name for name in _LISTS},
}
_NO_AVERAGE = "set the ema section to keep a moving average of the weights"
_SLIM = "for quantization and pruning, see the qat and compression_training sections"


def classification(config: Conversion) -> None:
    config.copy({"Global.seed": "seed", "Arch.use_sync_bn": "sync_batch_norm"})
    _amp_block(config)
    _batch(config, "DataLoader.Train.sampler.batch_size", "Global.update_freq")
    vision_script.convert(config, ocr=False)
    if code.given(config, "EMA"):
        config.put("ema.enable", True, "EMA")
        config.copy({"EMA.decay": "ema.decay"})
    _unsupported(config, {"Slim": _SLIM})
    config.finish(common.IN_SCRIPT)


def ocr(config: Conversion) -> None:
    config.copy({"Global.seed": "seed", "Global.use_sync_bn": "sync_batch_norm"})
    _amp(config, "Global.use_amp", _OCR_AMP, level="o2", scale=1.0, dynamic=False)
    _amp_block(config)
    _batch(config, "Train.loader.batch_size_per_card")
    vision_script.convert(config, ocr=True)
    _unsupported(config, {"Global.use_ema": _NO_AVERAGE})
    config.finish(common.IN_SCRIPT)


def detection(config: Conversion) -> None:
    _amp(config, "amp", _DETECTION_AMP, level="o1", scale=1024.0, dynamic=True)
    _amp_block(config)
    _batch(config, "TrainReader.batch_size")
    detection_script.convert(config)
    if code.given(config, "norm_type") == "sync_bn":
        config.put("sync_batch_norm", True, "norm_type")
    _detection_average(config)
    _unsupported(config, {"use_simple_ema": _NO_AVERAGE, "slim": _SLIM})
    config.skip(
        {
            "find_unused_parameters": "unused parameters behave as on one device",
            "fleet use_fused_allreduce_gradients": "gradients are always reduced in buckets, once per update",
        }
    )
    config.finish(common.IN_SCRIPT)


def _detection_average(config: Conversion) -> None:
    if not config.read("use_ema", bool):
        return
    for field, default in (("enable", True), ("decay", 0.9998), ("decay_type", "threshold")):
        config.put(f"ema.{field}", default, "use_ema")
    config.copy({"ema_decay": "ema.decay", "ema_decay_type": "ema.decay_type"})
    if parts := config.read("ema_black_list", list[str]):
        config.put("ema.exclude", list(map(re.escape, parts)), "ema_black_list")
    config.skip({"ema_filter_no_grad": "frozen weights are never averaged"})
    if config.read("cycle_epoch", int, -1) > 0:
        config.say("cycle_epoch", "not converted: the average is never reset")


def _amp_block(config: Conversion) -> None:
    """PaddleClas's block, which is on unless it says otherwise."""
    if config.got("amp.enable"):
        config.skip({"AMP": "the library's own switch sets the precision"})
    elif code.given(config, "AMP"):
        keys = dict(_AMP_BLOCK)
        if not config.node("AMP.level") and config.read("AMP.use_pure_fp16", bool):  # from before there were levels
            keys["level"] = ""
        switch = config.first("AMP.use_amp", "AMP.enable")
        _amp(config, switch, keys, level="o1" if keys["level"] else "o2", scale=1.0, dynamic=False, on=True)
        config.skip({"AMP.use_fp16_test": "evaluation has the precision of training"})
        config.skip_rest("AMP", "the amp section has no such setting")


def _amp(
    config: Conversion, switch: str, keys: dict[str, str], level: str, scale: float, dynamic: bool, on: bool = False
) -> None:
    """`keys` gives the key of each field, and the other arguments are the library's defaults."""
    keys, present = dict(keys), " ".join(keys.values())
    if not config.read(switch, bool, on) or common.is_float32(config, keys["level"]):
        flag = ", as PaddleDetection's --amp flag is not in the file; add amp: true" * (switch == "amp")
        config.skip({present: f"mixed precision is off{'' if config.node(switch) else flag}"})
        return
    config.put("amp.enable", True, switch)
    config.put("amp.level", config.read(keys["level"], Literal["o1", "o2"], level), keys.pop("level"))
    scale_key, dynamic_key = keys.pop("init_loss_scaling"), keys.pop("use_dynamic_loss_scaling", "")
    if config.got("amp.level") == "o1":
        config.skip({keys.pop("use_promote", ""): "Paddle reads it only at O2"})
    config.copy({key: f"amp.{field}" for field, key in keys.items()})
    if config.got("amp.dtype") == "bfloat16":
        config.skip({f"{scale_key} {dynamic_key}": "bfloat16 needs no loss scaling"})
        return
    common.grad_scaler(config, switch, scale, config.read(dynamic_key, bool, dynamic) if dynamic_key else dynamic)
    config.copy({scale_key: "amp.init_loss_scaling"})


def _batch(config: Conversion, key: str, steps_key: str = "") -> None:
    steps = config.read(steps_key, Count, 1) if steps_key else 1
    common.accumulate(config, steps, steps_key)
    size = code.count(config, key)  # not read, as the reader's other keys are not ours to check
    arithmetic = common.per_rank_batch(size if isinstance(size, int) else None, steps, None)
    common.say_batch(config, " ".join(key for key in (key, steps_key) if config.peek(key)), arithmetic)


def _unsupported(config: Conversion, reasons: dict[str, str]) -> None:
    config.skip({key: reason for key, reason in reasons.items() if code.given(config, key)})
