"""From the sharding settings to what is divided, and into which buckets."""

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph
from autostrategy.graph.mesh import EXPERT_SHARD
from autostrategy.graph.storage import with_shards
from autostrategy.strategy import ShardingConfig

_FEWEST_BUCKETS = 32  # stages 2 and 3 hold a few buckets whole, which must be small beside the shards
_FEWEST_TO_OVERLAP = 2  # stage 1 keeps all gradients anyway, and every collective makes the ranks wait for each other
_SMALLEST_BUCKET = 1 << 18
_EFFICIENT_BUCKET = 1 << 20  # a small model takes buckets up to this size if its activations dwarf them


@register_pass("sharding")
class ZeroSharding(Pass):
    phase = "placement"
    sections = ("sharding",)
    after = ("bucket_size", "split_weights")
    provides = ("shards",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        config, dp = self.config, context.mesh[context.mesh.copies]
        degree = min(config.degree, dp)
        if dp % degree:
            which = "dp x cp" if context.mesh.cp > 1 else "data-parallel"
            divisors = ", ".join(str(n) for n in range(1, dp + 1) if dp % n == 0)
            raise StrategyError(
                f"{context.where('sharding.degree')}: {degree} does not divide the {dp} {which} ranks; "
                f"choose one of {divisors}"
            )
        if degree == 1:
            context.note(f"{context.where('sharding.enable')}: each shard group has one rank, so no state is divided")
        return graph.with_storage(
            shard_degree=degree,
            expert_shard_degree=with_shards(context.mesh, degree)[EXPERT_SHARD] if context.mesh.ep > 1 else 1,
            shard_state=True,
            shard_grads=config.stage >= 2,
            shard_params=config.stage == 3,
            bucket_numel=context.decide("shards' bucket size", lambda: self._bucket_numel(graph, context, degree)),
            keep_members_whole=config.partition_algor == "use_order",
            overlap=config.enable_overlap or graph.storage.overlap,
        )

    def _bucket_numel(self, graph: Graph, context: Context, degree: int) -> int:
        config, default = self.config, ShardingConfig()
        asked = {config.param_bucket_size_numel, config.grad_bucket_size_numel} - {1}
        if config.comm_buffer_size_MB != default.comm_buffer_size_MB:
            asked.add(max(int(config.comm_buffer_size_MB * 2**20) // 4, 1))
        if len(asked) > 1:
            context.note(f"sharding: weights and gradients share their buckets, so both take {min(asked)} elements")
        if asked:
            if 0 < graph.storage.bucket_numel < min(asked):
                context.note(f"sharding: its buckets of {min(asked)} elements replace dp_optimization's smaller ones")
            return min(asked)
        sizes = [variable.value.numel for variable in graph.variables.values() if variable.is_weight]
        largest = graph.storage.bucket_numel or int(default.comm_buffer_size_MB * 2**20) // 4
        fewest = _FEWEST_BUCKETS if config.stage > 1 else _FEWEST_TO_OVERLAP
        activations = sum(value.numel for op in graph.ops for value in op.results)
        hardly_felt = min(activations // _FEWEST_BUCKETS, _EFFICIENT_BUCKET)
        numel = min(largest, max(sum(sizes) // (fewest * context.mesh.pp), hardly_felt, _SMALLEST_BUCKET))
        if config.partition_algor != "use_order":
            hyperparams = context.optimizer.hyperparams if context.optimizer else {}
            opaque = {name for name, hyper in hyperparams.items() if hyper.kind == "other"}
            sizes = [v.value.numel for name, v in graph.variables.items() if v.trainable and name in opaque]
        # Weights that stay whole fill the shards evenly only if a bucket has several for each.
        return max(numel, 4 * degree * max(sizes, default=0))
