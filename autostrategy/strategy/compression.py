"""The `compression_training` section, in the shape that DeepSpeed gives it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from autostrategy.strategy.section import Rules, Section, subsection
from autostrategy.strategy.values import Index, Pattern, inert, setting, show

QuantizationType = Literal["symmetric", "asymmetric"]

_OFFSET = "The update at which the technique starts."
_GRID = "Whether the levels are centred on zero or span the minimum to the maximum."
_METHOD = "l1 ranks by magnitude; topk learns scores through a straight-through mask."
_SHARED = "Settings common to all groups."
_GROUPS = "Groups of layers, by a name of your choice."
_PARAMS = "The group's own settings."


def _block_shape(text: str) -> str:
    match = re.fullmatch(r"([1-9]\d{0,5})([x:])([1-9]\d{0,5})", text.strip().lower())
    if not match or (match[2] == ":" and int(match[1]) >= int(match[3])):
        raise ValueError(f"expected a block such as 4x1, or N of every M such as 2:4, got {show(text)}")
    return match[0]


def _required(section: Section, *names: str) -> Rules:
    for name in names:
        if getattr(section, name) in (None, []):
            yield name, f"required; add it under {section._path}"


class WeightQuantizationParams(Section):
    start_bits: int | None = setting(None, "Bits when quantization starts. Required.", ge=1, le=32)
    target_bits: int | None = setting(None, "Bits at the end. Required.", ge=1, le=32)
    quantization_period: int = setting(1, "Updates before the first drop of one bit; 0 drops one at each.", ge=0)

    def _rules(self) -> Rules:
        yield from _required(self, "start_bits", "target_bits")
        if self.start_bits and self.target_bits and self.target_bits > self.start_bits:
            yield "target_bits", f"is above start_bits; lower it to {self.start_bits} or less"


class ActivationQuantizationParams(Section):
    bits: int | None = setting(None, "Bits in a quantized activation. Required.", ge=1, le=32)

    def _rules(self) -> Rules:
        yield from _required(self, "bits")


class PruningParams(Section):
    dense_ratio: float | None = setting(None, "The share that is kept. Required.", gt=0, le=1)

    def _rules(self) -> Rules:
        yield from _required(self, "dense_ratio")


class _Group(Section):
    modules: list[Pattern] = setting(["*"], "Patterns for the group's layers.", min_length=1)
    related_modules: list[list[Pattern]] | None = setting(
        None,
        "For each entry of modules, patterns for the layers that shrink with it. "
        "It has no effect on quantization and sparse pruning.",
    )

    def _rules(self) -> Rules:
        if self.related_modules and len(self.related_modules) != len(self.modules):
            count = len(self.modules)
            yield "related_modules", f"needs one list for each entry of modules ({count}), as in [[a, b]]"


class WeightQuantizationGroup(_Group):
    params: WeightQuantizationParams = subsection(WeightQuantizationParams, _PARAMS)


class ActivationQuantizationGroup(_Group):
    params: ActivationQuantizationParams = subsection(ActivationQuantizationParams, _PARAMS)


class PruningGroup(_Group):
    params: PruningParams = subsection(PruningParams, _PARAMS)


class _Shared(Section):
    enabled: bool = setting(False, "Apply the technique.")
    schedule_offset: int = setting(1000, _OFFSET, ge=0)


class MixedQuantizeConfig(Section):
    enabled: bool = setting(False, "Blend each quantized weight with its original.")
    quantize_change_ratio: float = setting(0.001, "Drop in the original's share at each update.", ge=0, le=1)


class WeightQuantizationShared(_Shared):
    schedule_offset: int = setting(0, _OFFSET, ge=0)
    quantization_type: QuantizationType = setting("symmetric", _GRID)
    rounding: Literal["nearest", "stochastic"] = setting("nearest", "How a value picks its level.")
    quantize_groups: int = setting(1, "Parts of each weight that have a scale of their own.", ge=1)
    quantize_weight_in_forward: bool = setting(False, "Quantize in forward; false does so after the update.")
    quantizer_kernel: bool = inert(False, "there is one quantizer, made of Paddle's ops", source="DeepSpeed")
    quantize_verbose: bool = setting(False, "Log each change in the number of bits.")
    fp16_mixed_quantize: MixedQuantizeConfig = subsection(MixedQuantizeConfig, "Ease into quantization.")


class ActivationQuantizationShared(_Shared):
    quantization_type: QuantizationType = setting("symmetric", _GRID)
    range_calibration: Literal["dynamic", "static"] = setting(
        "dynamic", "dynamic measures each token's range; static keeps a running one."
    )


class SparsePruningShared(_Shared):
    method: Literal["l1", "topk", "snip_momentum"] = setting(
        "l1", f"{_METHOD} snip_momentum ranks blocks by a running mean of weight times gradient."
    )
    block_pattern: Annotated[str, AfterValidator(_block_shape)] = setting(
        "4x1", "For snip_momentum, the block that is pruned as one (4x1), or N of every M (2:4)."
    )
    dense_ratio: float = setting(0.1, "For snip_momentum, the share kept at the end.", gt=0, lt=1)
    schedule_offset_stride: int = setting(1, "For snip_momentum, updates between prunings.", ge=1)
    schedule_offset_end: int | None = setting(
        None, "For snip_momentum, the update of the last pruning. Null means schedule_offset.", ge=0
    )
    excluded_modules: list[Pattern] = setting([], "For snip_momentum, patterns for layers to leave dense.")

    def _rules(self) -> Rules:
        if self.schedule_offset_end is not None and self.schedule_offset_end < self.schedule_offset:
            yield (
                "schedule_offset_end",
                f"is before schedule_offset; raise it to {self.schedule_offset} or more",
            )


class PruningShared(_Shared):
    method: Literal["l1", "topk"] = setting("l1", _METHOD)


class HeadPruningShared(_Shared):
    method: Literal["l1", "topk"] = setting("topk", _METHOD)
    num_heads: int | None = setting(None, "Attention heads in each layer. Required when enabled.", ge=1)

    def _rules(self) -> Rules:
        if self.enabled:
            yield from _required(self, "num_heads")


def _needs_groups(shared: _Shared, groups: Mapping[str, Any]) -> Rules:
    if shared.enabled and not groups and getattr(shared, "method", None) != "snip_momentum":
        yield "different_groups", "required when enabled; add a named group with its params and modules"


class WeightQuantizationConfig(Section):
    shared_parameters: WeightQuantizationShared = subsection(WeightQuantizationShared, _SHARED)
    different_groups: dict[str, WeightQuantizationGroup] = setting({}, _GROUPS)

    def _rules(self) -> Rules:
        return _needs_groups(self.shared_parameters, self.different_groups)


class ActivationQuantizationConfig(Section):
    shared_parameters: ActivationQuantizationShared = subsection(ActivationQuantizationShared, _SHARED)
    different_groups: dict[str, ActivationQuantizationGroup] = setting({}, _GROUPS)

    def _rules(self) -> Rules:
        return _needs_groups(self.shared_parameters, self.different_groups)


class SparsePruningConfig(Section):
    shared_parameters: SparsePruningShared = subsection(SparsePruningShared, _SHARED)
    different_groups: dict[str, PruningGroup] = setting({}, _GROUPS)

    def _rules(self) -> Rules:
        return _needs_groups(self.shared_parameters, self.different_groups)


class PruningConfig(Section):
    shared_parameters: PruningShared = subsection(PruningShared, _SHARED)
    different_groups: dict[str, PruningGroup] = setting({}, _GROUPS)

    def _rules(self) -> Rules:
        return _needs_groups(self.shared_parameters, self.different_groups)


class HeadPruningConfig(Section):
    shared_parameters: HeadPruningShared = subsection(HeadPruningShared, _SHARED)
    different_groups: dict[str, PruningGroup] = setting({}, _GROUPS)

    def _rules(self) -> Rules:
        return _needs_groups(self.shared_parameters, self.different_groups)


class LayerReductionConfig(Section):
    enabled: bool = setting(False, "Train a student that keeps only some of the repeated layers.")
    keep_number_layer: int | None = setting(None, "Layers in the student.", ge=1)
    module_name_prefix: str | None = setting(None, "Path of the list that holds the repeated layers.")
    teacher_layer: list[Index] = setting([], "For each student layer, the teacher layer it starts from.")
    other_module_name: list[str] = inert(
        [], "the student keeps every layer outside the repeated ones", source="DeepSpeed"
    )

    def _rules(self) -> Rules:
        keep, listed = self.keep_number_layer, len(self.teacher_layer)
        if self.enabled and not keep and not listed:
            yield "teacher_layer", "required when enabled; list the layers to keep, such as [1, 3]"
        if self.enabled and keep and listed and keep != listed:
            yield "keep_number_layer", f"is {keep}, but teacher_layer lists {listed}; make them agree"


class CompressionTrainingConfig(Section):
    weight_quantization: WeightQuantizationConfig = subsection(WeightQuantizationConfig, "Quantize weights.")
    activation_quantization: ActivationQuantizationConfig = subsection(
        ActivationQuantizationConfig, "Quantize the inputs of layers."
    )
    sparse_pruning: SparsePruningConfig = subsection(SparsePruningConfig, "Prune single weights or blocks.")
    row_pruning: PruningConfig = subsection(PruningConfig, "Prune the output features of linear layers.")
    head_pruning: HeadPruningConfig = subsection(HeadPruningConfig, "Prune attention heads.")
    channel_pruning: PruningConfig = subsection(PruningConfig, "Prune the output channels of convolutions.")
    layer_reduction: LayerReductionConfig = subsection(LayerReductionConfig, "Drop whole layers.")
