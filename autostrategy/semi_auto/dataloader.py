"""`shard_dataloader`: a loader that knows which dimension of the mesh divides its batches."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle

from autostrategy.annotations import eager_loops
from autostrategy.annotations.mesh import ProcessMesh
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.errors import ModelError
from autostrategy.graph import Mesh
from autostrategy.semi_auto.placements import as_mesh, data_dim, spec_on
from autostrategy.semi_auto.ranks import note


def flat(nest: Any) -> list[Any]:
    return [leaf for item in nest for leaf in flat(item)] if type(nest) in (list, tuple) else [nest]


def fields_of(batch: Any) -> list[Any]:
    return list(batch.values()) if isinstance(batch, Mapping) else list(batch) if type(batch) is list else [batch]


class ShardDataloader:
    """Yields global batches, which a DistModel divides, or this rank's shares if the data `is_split` already."""

    def __init__(
        self, loader: Any, meshes: Sequence[tuple[ProcessMesh, str | None]], keys: Sequence[str] | None, is_split: bool
    ) -> None:
        self._loader, self._meshes, self._keys, self.is_split = loader, meshes, keys, is_split
        self.specs = [spec_on(mesh, [dim]) for mesh, dim in meshes]
        self.batch_sampler = loader.batch_sampler
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None)
        self.has_model = False  # whether it was given to a DistModel
        self.labels: int | None = None  # the tensors in the last field of the last batch
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "ShardDataloader":
        self._batches = None
        return self

    __call__ = __iter__

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = iter(self._loader)
        batch = self._chosen(next(self._batches))
        if not self.has_model:
            eager_loops.watch_data()
        return batch

    def first(self) -> Any:
        """A batch, which leaves a running pass where it is."""
        return self._chosen(next(iter(self._loader)))

    def _chosen(self, batch: Any) -> Any:
        if self._keys is not None:
            if not isinstance(batch, Mapping) or not all(key in batch for key in self._keys):
                found = f"has {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
                raise ModelError(
                    f"dist.shard_dataloader has the input_keys {list(self._keys)}, but a batch {found}; name the "
                    "keys of its dict, or leave them out"
                )
            batch = {key: batch[key] for key in self._keys}
        self.labels = len(flat(fields_of(batch)[-1]))
        return batch

    def check_shares(self, mesh: Mesh) -> None:
        """The ranks that have read the same share must be those that the engine runs on the same samples."""
        for own, dim in self._meshes if self.is_split else ():
            if dim is None:
                continue
            pairs = {(own.get_rank_by_dim_and_process_id(dim, r), mesh.index(r, "dp")) for r in own.process_ids}
            if not len(pairs) == own.get_dim_size(dim) == mesh.dp:
                raise ModelError(
                    f"the data is split along {dim!r} of {own}, but those are not the data-parallel ranks of the mesh "
                    f"{mesh}; make {dim!r} the first dimension of the whole mesh, or give all ranks the whole dataset"
                )


def shard_dataloader(
    dataloader: Any,
    meshes: Any,
    input_keys: Sequence[str] | None = None,
    shard_dims: Any = None,
    is_dataset_splitted: bool = False,
    dense_tensor_idx: list[list[int]] | None = None,
) -> ShardDataloader:
    """A loader for `to_static`. `meshes` is one mesh or one for each field, and `shard_dims` divides the batch."""
    refuse_sharded(dataloader, "the loader of dist.shard_dataloader")
    if not isinstance(dataloader, paddle.io.DataLoader):
        raise ModelError(f"dist.shard_dataloader was given a {type(dataloader).__name__}; pass a paddle.io.DataLoader")
    placed = _placed(meshes, shard_dims)
    if not placed:
        raise ModelError("dist.shard_dataloader was given no meshes; pass a dist.ProcessMesh, or one for each field")
    is_divided = any(dim for _, dim in placed)
    if is_dataset_splitted and not is_divided:
        raise ModelError("dist.shard_dataloader: is_dataset_splitted needs shard_dims; name the dimension of the parts")
    if dense_tensor_idx is not None:
        note("dist.shard_dataloader: dense_tensor_idx has no effect: all tensors of a batch are ordinary ones")
    sampler = dataloader.batch_sampler
    has_parts = isinstance(sampler, paddle.io.DistributedBatchSampler) and sampler.nranks > 1
    if is_divided and not is_dataset_splitted and type(sampler) is paddle.io.BatchSampler and sampler.shuffle:
        # As in Paddle the epoch seeds the order, so that the ranks agree whatever their own seeds are.
        dataloader = copy.copy(dataloader)
        dataloader.batch_sampler = paddle.io.DistributedBatchSampler(
            dataloader.dataset, sampler.batch_size, num_replicas=1, rank=0, shuffle=True, drop_last=sampler.drop_last
        )
    return ShardDataloader(dataloader, placed, input_keys, is_dataset_splitted or (is_divided and has_parts))


def _placed(meshes: Any, dims: Any) -> list[tuple[ProcessMesh, str | None]]:
    if not isinstance(meshes, list | tuple) and not isinstance(dims, list | tuple):
        mesh = as_mesh(meshes, "shard_dataloader")
        return [(mesh, None if dims is None else data_dim(mesh, dims, "shard_dataloader"))]
    meshes = meshes if isinstance(meshes, list | tuple) else [meshes]
    dims = dims if isinstance(dims, list | tuple) else [dims] * len(meshes)
    if len(dims) != len(meshes):
        raise ModelError(
            f"dist.shard_dataloader has {len(dims)} shard_dims for {len(meshes)} meshes; give one for each, or one "
            "for all"
        )
    return [pair for mesh, dim in zip(meshes, dims) for pair in _placed(mesh, dim)]
