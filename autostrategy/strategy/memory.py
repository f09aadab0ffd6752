"""Sections that trade time for device memory."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from autostrategy import limits
from autostrategy.strategy.section import Rules, Section, subsection
from autostrategy.strategy.values import Index, Pattern, setting


def _name_of(tensor: Any) -> Any:
    """Scripts written for Paddle list the tensors themselves."""
    try:
        return tensor.name
    except AttributeError:
        return tensor
    except (ValueError, RuntimeError):
        raise ValueError("this tensor has no name; give a layer's path, or use auto.recompute") from None


class RefinedOpsPattern(Section):
    main_ops: list[str] = setting([], "Consecutive ops whose results are kept. Required.")
    pre_ops: list[str] = setting([], "Ops that must come just before them.")
    suf_ops: list[str] = setting([], "Ops that must come just after them.")
    num: int = setting(-1, "How many matches to keep in each segment; -1 for all.", ge=-1)

    def _rules(self) -> Rules:
        if not self.main_ops:
            yield "main_ops", "required; list the ops whose results to keep, such as [matmul]"


class RecomputeConfig(Section):
    enable: bool = setting(False, "Drop activations in forward and compute them again in backward.")
    checkpoints: list[Annotated[Pattern, BeforeValidator(_name_of)]] = setting(
        [], "Patterns that mark the segments, unless auto.recompute does. Empty means each repeated block."
    )
    no_recompute_segments: list[Index] = setting([], "Indices of segments that keep their activations.")
    sr: int = setting(0, "How many of each rank's first pipeline chunks keep their activations.", ge=0)
    refined_ops_patterns: list[RefinedOpsPattern] = setting([], "Ops inside segments whose results are kept.")
    enable_tuning: bool = setting(False, "Let tuning choose which segments to recompute.")


class ActivationCheckpointingConfig(Section):
    _spellings = {"partitioned_activations": "partition_activations"}

    number_checkpoints: int | None = setting(None, "Cut this many segments of about equal size.", ge=1)
    partition_activations: bool = setting(
        False, "Each mp rank stores its slice of a checkpoint and gathers it for backward."
    )
    cpu_checkpointing: bool = setting(False, "Hold checkpoints in host memory until backward.")
    contiguous_memory_optimization: bool = setting(False, "Put checkpoints in one preallocated buffer.")
    synchronize_checkpoint_boundary: bool = setting(False, "Wait for the device at each segment boundary.")
    profile: bool = setting(False, "Log each segment's forward and recompute time.")


class _OffloadTarget(Section):
    device: Literal["none", "cpu", "nvme"] = setting("none", "Where the state waits between uses.")
    nvme_path: str | None = setting(None, "Folder for the swap files. Required with nvme.")
    pin_memory: bool = setting(False, "Use page-locked host buffers where there is a GPU.")

    def _rules(self) -> Rules:
        if self.device == "nvme" and self.nvme_path is None:
            yield "device", f"nvme needs a folder for its swap files; set {self._dotted('nvme_path')}"


class OffloadParamConfig(_OffloadTarget):
    buffer_count: int = setting(5, "Staging buffers.", ge=0, limit=limits.BUFFERS)
    buffer_size: int = setting(100_000_000, "Most elements in one staging buffer.", ge=0)
    max_in_cpu: int = setting(1_000_000_000, "Elements that may stay in host memory with nvme.", ge=0)


class OffloadOptimizerConfig(_OffloadTarget):
    buffer_count: int = setting(4, "Staging buffers.", ge=0, limit=limits.BUFFERS)
    pipeline_read: bool = setting(False, "Read the next tile while this one updates.")
    pipeline_write: bool = setting(False, "Write the last tile while this one updates.")
    fast_init: bool = setting(False, "Start the state as sparse files of zeros.")
    ratio: float = setting(1.0, "Share of the state that is offloaded.", ge=0, le=1)

    @property
    def pipeline(self) -> bool:
        """Whether reads or writes overlap with the update."""
        return self.pipeline_read or self.pipeline_write


class OffloadConfig(Section):
    _spellings = {"offload_param": "param", "offload_optimizer": "optimizer"}

    param: OffloadParamConfig = subsection(OffloadParamConfig, "Parameters. Needs sharding stage 3.")
    optimizer: OffloadOptimizerConfig = subsection(OffloadOptimizerConfig, "Optimizer state. Needs sharding.")
