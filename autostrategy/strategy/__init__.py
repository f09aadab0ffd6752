"""The strategy and its sections. Nothing here imports Paddle or NumPy."""

from autostrategy.strategy.compression import CompressionTrainingConfig
from autostrategy.strategy.execution import (
    AmpConfig,
    EmaConfig,
    FusedLinearPromotionConfig,
    FusedPassesConfig,
    PlannerConfig,
    ProfilerConfig,
    QATConfig,
    TuningConfig,
)
from autostrategy.strategy.memory import ActivationCheckpointingConfig, OffloadConfig, RecomputeConfig
from autostrategy.strategy.parallelism import (
    DatasetConfig,
    DPOptimizationConfig,
    GradientMergeConfig,
    MeshConfig,
    MPOptimizationConfig,
    PipelineConfig,
    ShardingConfig,
    SPOptimizationConfig,
)
from autostrategy.strategy.root import Strategy, field_paths
from autostrategy.strategy.section import Section

__all__ = [
    "ActivationCheckpointingConfig",
    "AmpConfig",
    "CompressionTrainingConfig",
    "DPOptimizationConfig",
    "DatasetConfig",
    "EmaConfig",
    "FusedLinearPromotionConfig",
    "FusedPassesConfig",
    "GradientMergeConfig",
    "MPOptimizationConfig",
    "MeshConfig",
    "OffloadConfig",
    "PipelineConfig",
    "PlannerConfig",
    "ProfilerConfig",
    "QATConfig",
    "RecomputeConfig",
    "SPOptimizationConfig",
    "Section",
    "ShardingConfig",
    "Strategy",
    "TuningConfig",
    "field_paths",
]
