"""From the strategy's groups to what is done to each weight."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from autostrategy.compiler.pass_manager import Context
from autostrategy.compression.transforms.records import Mask, Rounding, Treatment
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph

from .activations import QUANTIZE
from .sites import SECTION, Site, Sites
from .snip import Blocks, Snip

TECHNIQUES = ("weight_quantization", "sparse_pruning", "row_pruning", "head_pruning", "channel_pruning")
_SNIP_FIELDS = ("block_pattern", "dense_ratio", "schedule_offset_stride", "schedule_offset_end", "excluded_modules")
_MATRICES = ("linear", "convolution")


class Owned(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    initial: Callable[[], np.ndarray]
    trained_as: str | None = None  # the weight whose optimizer settings it takes


class Ranking(NamedTuple):
    """A mask that is chosen once, by magnitude."""

    weight: str
    mask: Mask
    ratio: float
    offset: int


class Recipe:
    def __init__(self, graph: Graph, context: Context, configs: dict[str, Any]) -> None:
        self._graph, self._context, self._sites = graph, context, Sites(graph, context)
        self.treatments: dict[str, Treatment] = {}
        self.owned: dict[str, Owned] = {}
        self.rankings: list[Ranking] = []
        self.snip: Snip | None = None
        for technique, config in configs.items():
            if not config.shared_parameters.enabled:
                continue
            if technique == "weight_quantization":
                self._quantize(config)
            elif technique == "sparse_pruning":
                self._prune_sparsely(config)
            else:
                self._prune_units(technique, config)

    def _refuse(self, field: str, text: str) -> NoReturn:
        raise StrategyError(f"{self._context.where(field)}: {text}")

    def _quantize(self, config: Any) -> None:
        shared, own = config.shared_parameters, f"{SECTION}.weight_quantization.shared_parameters"
        mixed, symmetric = shared.fp16_mixed_quantize, shared.quantization_type == "symmetric"
        if shared.quantizer_kernel:
            self._context.no_effect(f"{own}.quantizer_kernel", "there is one quantizer, made of Paddle's ops")
        kinds = (*_MATRICES, "embedding")
        for _, group, found in self._sites.grouped("weight_quantization", config.different_groups, kinds):
            params = group.params
            if shared.rounding == "stochastic" and symmetric and params.target_bits <= 2:
                self._context.no_effect(
                    f"{own}.rounding", "at 1 and 2 bits, a symmetric level goes by sign and size alone"
                )
            for site in (site for sites in found for site in sites):
                by_token = site.kind == "embedding" and shared.quantize_weight_in_forward
                groups = site.shape[0] if by_token else shared.quantize_groups
                if (size := math.prod(site.shape)) % groups:
                    self._refuse(
                        f"{own}.quantize_groups",
                        f"{groups} does not divide the {size} elements of {site.weight}; choose a number that does",
                    )
                rounding = Rounding(
                    params.start_bits,
                    params.target_bits,
                    params.quantization_period,
                    shared.schedule_offset,
                    symmetric,
                    groups,
                    site.outputs,
                    shared.rounding == "stochastic",
                    shared.quantize_weight_in_forward,
                    mixed.quantize_change_ratio if mixed.enabled else None,
                )
                self.treatments[site.weight] = Treatment(rounding)

    def _add(self, weight: str, mask: Mask) -> None:
        known = self.treatments.get(weight, Treatment())
        self.treatments[weight] = replace(known, masks=(*known.masks, mask))

    def _along(self, weight: str, axis: int, mask: Mask, **changes: Any) -> Mask:
        """`mask`'s units laid along one axis of a weight."""
        shape = self._graph.variables[weight].value.shape
        return replace(mask, shape=tuple(n if dim == axis else 1 for dim, n in enumerate(shape)), **changes)

    def _source(self, technique: str, site: Site, shared: Any, ratio: float, units: tuple[int, ...]) -> Mask:
        """Own the scores or the mask of a layer's units."""
        stem = f"{site.weight}@{technique}"
        if shared.method != "topk":
            self.owned[f"{stem}_mask"] = Owned(units, "uint8", partial(np.ones, units, "uint8"))
            return Mask(f"{stem}_mask", units)
        if self._context.optimizer and self._context.optimizer.is_opaque:
            self._refuse(
                f"{SECTION}.{technique}.shared_parameters.method",
                f"this {self._context.optimizer.name} cannot train the scores of topk; choose l1, or use SGD, "
                "Momentum, Adam, AdamW or Lamb (not a subclass) with Paddle's own regularizers",
            )
        fan_in = {"sparse_pruning": math.prod(units) // site.shape[site.outputs], "head_pruning": units[0]}
        initial = partial(_random_scores, stem, units, fan_in.get(technique, 1))
        self.owned[f"{stem}_scores"] = Owned(units, "float32", initial, site.weight)
        return Mask(f"{stem}_scores", units, learnt=ratio, offset=shared.schedule_offset)

    def _prune(self, site: Site, mask: Mask, shared: Any, ratio: float) -> None:
        self._add(site.weight, mask)
        if shared.method == "l1":
            self.rankings.append(Ranking(site.weight, mask, ratio, shared.schedule_offset))

    def _prune_sparsely(self, config: Any) -> None:
        shared, own = config.shared_parameters, f"{SECTION}.sparse_pruning.shared_parameters"
        groups = self._sites.grouped("sparse_pruning", config.different_groups, _MATRICES)
        pools = [(group.params.dense_ratio, [site for sites in found for site in sites]) for _, group, found in groups]
        changed = [name for name in _SNIP_FIELDS if getattr(shared, name) != getattr(type(shared)(), name)]
        if shared.method == "snip_momentum":
            if pools and "dense_ratio" in changed:
                self._context.no_effect(f"{own}.dense_ratio", "each group has its own")
            self._snip(shared, own, pools or [(shared.dense_ratio, self._sites.matching(["*"], _MATRICES, own))])
            return
        for name in changed:
            self._context.no_effect(f"{own}.{name}", "it is for the method snip_momentum")
        for ratio, sites in pools:
            for site in sites:
                self._prune(site, self._source("sparse_pruning", site, shared, ratio, site.shape), shared, ratio)

    def _snip(self, shared: Any, own: str, pools: list[tuple[float, list[Site]]]) -> None:
        kinds = (*_MATRICES, "embedding", "norm")
        excluded = {
            site.path for site in self._sites.matching(shared.excluded_modules, kinds, f"{own}.excluded_modules")
        }
        end = shared.schedule_offset if shared.schedule_offset_end is None else shared.schedule_offset_end
        self.snip = Snip(shared.schedule_offset, end, shared.schedule_offset_stride, [])
        uneven = []
        for ratio, sites in pools:
            self.snip.pools.append((ratio, []))
            for site in (site for site in sites if site.path not in excluded):
                blocks = Blocks.of(site, shared.block_pattern)
                if blocks is None:
                    uneven.append(site.path)
                    continue
                self._add(site.weight, self._source("sparse_pruning", site, shared, ratio, site.shape))
                self.owned[blocks.scores] = Owned(blocks.scored, "float32", partial(np.zeros, blocks.scored))
                self.snip.pools[-1][1].append(blocks)
        if uneven:
            place = self._context.where(f"{own}.block_pattern")
            self._context.note(f"{place}: {shared.block_pattern} does not tile {', '.join(uneven)}, left dense")

    def _prune_units(self, technique: str, config: Any) -> None:
        shared = config.shared_parameters
        kind = "convolution" if technique == "channel_pruning" else "linear"
        for field, group, found in self._sites.grouped(technique, config.different_groups, [kind], relates=True):
            ratio, relating = group.params.dense_ratio, f"{field}.related_modules"
            for sites, wanted in zip(found, group.related_modules or [[]] * len(found)):
                for site, related in zip(sites, self._related(sites, wanted, relating)):
                    if technique == "head_pruning":
                        self._prune_heads(site, related, shared, ratio, relating)
                        continue
                    if site.op.kind.endswith("_transpose") and site.op.attrs["groups"] > 1:
                        self._refuse(f"{field}.modules", f"{site.path} is transposed and grouped; leave it out")
                    mask = self._source(technique, site, shared, ratio, (site.shape[site.outputs],))
                    self._prune(site, self._along(site.weight, site.outputs, mask), shared, ratio)
                    self._mask_bias(site, mask)
                    for other in related:
                        self._follow(site, other, mask, relating)

    def _mask_bias(self, site: Site, mask: Mask, **changes: Any) -> None:
        if site.bias:
            self._add(site.bias, replace(mask, shape=self._graph.variables[site.bias].value.shape, **changes))

    def _related(self, sites: list[Site], wanted: list[str], field: str) -> Iterator[list[Site]]:
        """The nth layer that a pattern matches goes with the nth of `sites`."""
        columns = [self._sites.matching([pattern], (*_MATRICES, "norm"), field) for pattern in wanted]
        for pattern, column in zip(wanted, columns):
            if len(column) != len(sites):
                self._refuse(
                    field,
                    f"{pattern!r} matches {len(column)} layers, for {len(sites)} that are pruned; give each of "
                    "these one, and a second related layer a pattern of its own",
                )
        return ([column[index] for column in columns] for index in range(len(sites)))

    def _follow(self, site: Site, other: Site, mask: Mask, field: str) -> None:
        """Mask the inputs of a layer that reads `site`'s pruned outputs."""
        # A norm and a depthwise convolution have one output for each input.
        channelwise = other.kind == "norm" or other.op.attrs.get("groups", 1) == other.shape[0] > 1
        axis, units = 0 if channelwise or other.op.kind.endswith("_transpose") else other.inputs, mask.shape[0]
        flattened = (site.kind, other.kind) == ("convolution", "linear") and other.shape[axis] % units == 0
        if other.shape[axis] != units and not flattened:
            self._refuse(
                field,
                f"{other.path} has {other.shape[axis]} inputs, but {site.path} has {units} outputs; name the "
                "layers that read those outputs",
            )
        count = other.shape[axis] // units
        channels_last = str(site.op.attrs.get("data_format")).endswith("C")
        self._add(other.weight, self._along(other.weight, axis, mask, **{"tile" if channels_last else "repeat": count}))
        if channelwise:
            self._mask_bias(other, mask)

    def _prune_heads(self, site: Site, related: list[Site], shared: Any, ratio: float, field: str) -> None:
        """`site` projects the heads' results, and `related` make their queries, keys and values."""
        heads, width = shared.num_heads, site.shape[site.inputs]
        if width % heads:
            self._refuse(
                f"{SECTION}.head_pruning.shared_parameters.num_heads",
                f"{heads} does not divide the {width} inputs of {site.path}; give the model's number of heads, "
                "and name each attention's output projection in modules",
            )
        mask = self._source("head_pruning", site, shared, ratio, (heads,))
        self._prune(site, self._along(site.weight, site.inputs, mask, repeat=width // heads), shared, ratio)
        # A pruned head reaches no output, unless it counts in the range of each token of the projection's input.
        before = self._graph.producers.get(site.op.args[0])
        implied = not (before and before.kind == QUANTIZE.kind and before.attrs["per"] != "static")
        for other in related:
            if other.kind != "linear" or other.shape[other.outputs] % width:
                self._refuse(
                    field,
                    f"{other.path} does not make {heads} heads of {width // heads} features; name the query, key "
                    "and value projections, and leave out those that several heads share",
                )
            fused = other.shape[other.outputs] // width
            tile = 1 if fused == 1 or self._interleaves(other, heads, fused) else fused
            changes = {"repeat": fused * width // heads // tile, "tile": tile, "implied": implied}
            self._add(other.weight, self._along(other.weight, other.outputs, mask, **changes))
            self._mask_bias(other, mask, **changes)

    def _interleaves(self, site: Site, heads: int, fused: int) -> bool:
        """Whether each head's query, key and value lie side by side, as the reshape after the projection tells."""
        op, width = site.op, site.shape[site.outputs]
        while op.kind in ("matmul", "add") and op.result in self._graph.users:
            op = self._graph.users[op.result][0]
        if op.kind != "reshape":
            return False
        shape = op.result.shape
        tail = next((shape[n:] for n in reversed(range(len(shape))) if math.prod(shape[n:]) == width), ())
        return tail[:1] == (heads,) and tail[:2] != (fused, heads)


def _random_scores(name: str, shape: tuple[int, ...], fan_in: int) -> np.ndarray:
    """DeepSpeed's distribution, drawn alike on every rank."""
    return np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape) / math.sqrt(fan_in)
