"""What a seed stands for: the ranks, the strategies, the sizes, the cuts and the kinds of state. Needs no Paddle."""

import random

CHANCES = {
    "frozen batch norm": 0.3,
    "live batch norm": 0.25,
    "in-place ops": 0.45,
    "dropout": 0.25,
    "read buffers": 0.2,
    "written buffers": 0.25,
    "repeated blocks": 0.5,
    "mixed samples": 0.25,
}
# Widths, then lengths. Only the last reaches the compiler's own thresholds.
SIZES = {"small": ([8, 12], [4, 5, 6]), "medium": ([12, 24], [8, 11, 16]), "large": ([32, 48], [40, 48, 64])}
LINEARS = [r"inner\.(up|down)$"]  # of the feed-forward blocks


def _layout(rng, ranks, folder):
    """The fields that change where and when things are computed."""

    def maybe(chance=0.5):
        return rng.random() < chance

    def flags(names):
        return {name: maybe() for name in names.split()}

    axes = rng.choices(["dp", "mp", "pp"], k=2 if ranks == 4 else 1)
    dp, mp, pp = ((2 if ranks == 4 else ranks) ** axes.count(axis) for axis in ("dp", "mp", "pp"))
    if pp == 4:  # the models are too shallow for four stages
        dp, pp = 2, 2
    strategy = {"mesh": {"dp": dp, "mp": mp, "pp": pp, "sp": mp > 1 and maybe()}}
    if mp > 1:
        strategy["mp_optimization"] = flags(
            "allreduce_matmul_grad_overlapping replace_with_c_embedding replace_with_parallel_cross_entropy"
        )
        strategy["sp_optimization"], strategy["fused_linear_promotion"] = flags("enable"), flags("enable")
    if pp > 1:
        mode = rng.choice(["FThenB", "1F1B", "Eager1F1B", "ZBH1"] + ["VPP", "ZBVPP"] * (pp == 2))
        strategy["pipeline"] = flags("enable_send_recv_overlap split_backward") | {
            "schedule_mode": mode,
            "vpp_degree": 2 if "VPP" in mode else 1,
            "accumulate_steps": rng.randint(1, 4),
        }
    if maybe(0.4):
        strategy["gradient_merge"] = {"enable": True, "k_steps": rng.randint(2, 3)}
    if maybe(0.4):
        size = {"enable": True, "fuse_grad_size_in_MB": rng.choice([0.001, 32])}
        strategy["dp_optimization"] = size | flags("fuse_all_reduce_ops overlap_comm_cacl")
    if maybe(0.7 if dp > 1 else 0.35):
        stage = rng.randint(1, 3)
        strategy["sharding"] = flags("enable_overlap") | {
            "enable": True,
            "stage": stage,
            "degree": rng.choice([2, 4]) if dp == 4 else dp,
            "partition_algor": rng.choice(["greedy_even", "use_order"]),
            "param_bucket_size_numel": rng.choice([1, 50, 400]),
        }
        disk = {"device": "nvme", "nvme_path": str(folder)}
        optimizer = disk | flags("pipeline_read pipeline_write fast_init") | {"ratio": rng.choice([1.0, 0.4])}
        strategy["offload"] = {"optimizer": optimizer} if maybe(0.35) else {}
        if stage == 3 and maybe():
            strategy["offload"]["param"] = disk | {"buffer_size": rng.choice([64, 10**8])}
    if maybe(0.4):
        kept = [{"main_ops": ["matmul"], "num": 1}] * maybe(0.3)
        strategy["recompute"] = {"enable": True, "refined_ops_patterns": kept}
        if maybe():
            stored = flags("partition_activations cpu_checkpointing contiguous_memory_optimization")
            strategy["activation_checkpointing"] = stored | {"number_checkpoints": rng.choice([None, 2, 3])}
    if maybe(0.4):
        strategy["fused_passes"] = {"enable": True}
    return strategy


def _spread(rng, strategy, has_experts):
    """Give some of the ranks to the sequence, and spread the experts."""
    mesh = strategy["mesh"] | {"cp": 1, "ep": 1}
    for axis, chance in (("mp", 0.4), ("dp", 0.2)):
        if mesh[axis] > 1 and rng.random() < chance:
            factor = rng.choice([2, 4]) if mesh[axis] == 4 else mesh[axis]
            mesh |= {axis: mesh[axis] // factor, "cp": mesh["cp"] * factor}
    if has_experts and rng.random() < 0.85:
        mesh["ep"] = rng.choice([2, 4]) if mesh["dp"] == 4 else mesh["dp"]
    return strategy | {"mesh": mesh}


def _amp(rng):
    return {"enable": True, "level": rng.choice(["o1", "o2"]), "use_master_grad": True, "init_loss_scaling": 64}


def _compression(rng, has_formula):
    """With `has_formula`, only what `random_references` computes in eager Paddle."""

    def technique(params, modules=LINEARS, related=None, **shared):
        shared = {"enabled": True, "schedule_offset": rng.randint(0, 1), **shared}
        group = {"params": params, "modules": modules, "related_modules": related}
        return {"shared_parameters": shared, "different_groups": {"group": group}}

    def either(plain, *others):
        return plain if has_formula else rng.choice([plain, *others])

    if either(False, False, False, True):
        return {"qat": {"enable": True, "weight_bits": rng.choice([4, 8]), "activation_bits": 8}}
    bits, half = rng.choice([4, 6]), {"dense_ratio": 0.5}
    techniques = {
        "weight_quantization": technique(
            {"start_bits": either(bits, bits + 1), "target_bits": bits}, quantize_weight_in_forward=either(True, False)
        ),
        "activation_quantization": technique({"bits": bits}, range_calibration=either("dynamic", "static")),
        "sparse_pruning": technique(half, method=either("l1", "topk", "snip_momentum")),
    }
    if not has_formula:
        up, down = [r"blocks\.0\.inner\.up$"], [r"blocks\.0\.inner\.down$"]
        techniques["row_pruning"] = technique(half, up, [down], method=rng.choice(["l1", "topk"]))
    return {"compression_training": dict(rng.sample(list(techniques.items()), rng.randint(1, 3)))}


def divisions(strategy):
    """Into how many parts a batch is divided: over the ranks, then by gradient merge, then for the pipeline."""
    merges = strategy.get("gradient_merge", {}).get("k_steps", 1)
    return strategy["mesh"]["dp"], merges, strategy.get("pipeline", {}).get("accumulate_steps", 1)


class Draw:
    def __init__(self, seed, folder="swap"):
        rng = random.Random(f"draw {seed}")
        self.seed, self.ranks = seed, rng.choices([1, 2, 3, 4], [6, 10, 1, 2])[0]
        self.checks_values = rng.random() < 0.5
        self.size = rng.choices(list(SIZES), [5, 3, 2])[0]
        # The dead bytes at which a program ends, and the size from which a value is handed out of its program.
        idle = rng.choice([1, 1 << 9, 1 << 11, 1 << 13, 1 << 15])
        self.cuts = (idle, rng.choice([0, idle // 4, 1 << 16]))
        if rng.random() < (0.6 if self.size == "large" else 0.15):
            self.cuts = None

        kind = rng.choices(["exact", "amp", "compression", "amp compression"], [72, 8, 12, 8])[0].split()
        has_formula = "amp" not in kind and rng.random() < 0.6
        self.numerics = {"seed": seed}  # the fields that change what is computed
        self.numerics |= {"amp": _amp(rng)} if "amp" in kind else {}
        self.numerics |= _compression(rng, has_formula) if "compression" in kind else {}
        self.is_compressed, self.has_eager_reference = "compression" in kind, has_formula or kind == ["exact"]

        self.updates = rng.choice([2, 2, 3])
        self.saved_after = rng.randint(1, self.updates - 1) if rng.random() < 0.3 else None
        # Each update has another length, so the last two can run under a plan with symbolic sizes.
        self.varies = random.Random(f"shapes {seed}").random() < 0.3
        if self.varies:
            self.updates, self.saved_after = 5, self.saved_after and 4
        self.strategy = self.resumed = _layout(rng, self.ranks, folder) | self.numerics
        if self.saved_after and rng.random() < 0.6:
            self.resumed = _layout(rng, self.ranks, folder) | self.numerics
        apart = random.Random(f"experts and sequences {seed}")
        self.experts = apart.random() < 0.35 and max(self.ranks, 2) * apart.randint(1, 2)  # in a routed mixture
        first, other = (_spread(apart, each, self.experts) for each in (self.strategy, self.resumed))
        self.strategy, self.resumed = first, first if self.resumed == self.strategy else other
        self.is_divided = any(max(divisions(each)) > 1 for each in (self.strategy, self.resumed))

        self.features = [name for name, chance in CHANCES.items() if rng.random() < chance]
        if self.is_divided and not self.has_eager_reference:  # only the eager reference runs share by share
            self.features = [name for name in self.features if name != "live batch norm"]
        has_norm, strategies = "live batch norm" in self.features, (self.strategy, self.resumed)
        self.is_by_share = has_norm and self.is_divided
        if self.is_by_share and all(divisions(each)[1:] == (1, 1) for each in strategies) and rng.random() < 0.7:
            self.strategy, self.resumed = (each | {"sync_batch_norm": True} for each in strategies)
            self.is_by_share = False
        if self.is_by_share:
            self.features = [name for name in self.features if name != "mixed samples"]

    def tags(self):
        """What the summary counts."""
        strategies, has_amp = (self.strategy, self.resumed), "amp" in self.numerics
        fields = "gradient_merge sharding offload recompute fused_passes".split()
        found = {
            f"ranks: {self.ranks}": True,
            f"size: {self.size}": True,
            f"cuts: {'drawn' if self.cuts else 'default'}": True,
            f"reference: {'eager Paddle' if self.has_eager_reference else 'a bare engine'}": True,
            "shapes: a new one in every update": self.varies,
            "values checked": self.checks_values,
            "numerics: amp": has_amp,
            "numerics: compression": self.is_compressed,
            "numerics: amp with compression": has_amp and self.is_compressed,
            "checkpoint: same layout": self.saved_after and self.resumed == self.strategy,
            "checkpoint: another layout": self.resumed != self.strategy,
            "model: routed experts": self.experts,
            "model: live batch norm, divided batch": self.is_by_share,
            "model: live batch norm, synchronized": self.strategy.get("sync_batch_norm"),
        }
        found |= {f"model: {name}": True for name in self.features}
        axes = "dp mp pp ep cp".split()
        found |= {f"layout: {axis}": any(s["mesh"][axis] > 1 for s in strategies) for axis in axes}
        found |= {f"layout: {field}": any(s.get(field) for s in strategies) for field in fields}
        return [tag for tag, holds in found.items() if holds]
