"""The table of bits, density and bytes per layer."""

from collections.abc import Sequence
from typing import NamedTuple

from autostrategy.utils.terminal import show_name


class Entry(NamedTuple):
    """One tensor of the model."""

    name: str
    shape: tuple[int, ...]
    kept: tuple[int, ...]
    bits: int
    density: float  # the share of the whole tensor that is stored and is not zero
    dense_bytes: int
    stored_bytes: int  # with its scales


def table(entries: Sequence[Entry], dense_bytes: int, stored_bytes: int) -> str:
    """A layer's shape, bits and density are those of its largest tensor. The totals are the whole model's."""
    layers: dict[str, list[Entry]] = {}
    for entry in entries:
        layers.setdefault(entry.name.rpartition(".")[0] or entry.name, []).append(entry)
    rows = [("layer", "shape", "kept", "bits", "density", "dense bytes", "bytes")]
    for layer, own in layers.items():
        main = max(own, key=lambda entry: entry.dense_bytes)
        shape, kept = ("x".join(map(str, each)) or "1" for each in (main.shape, main.kept))
        dense, stored = sum(entry.dense_bytes for entry in own), sum(entry.stored_bytes for entry in own)
        rows.append((show_name(layer), shape, kept, str(main.bits), f"{main.density:.2f}", f"{dense:,}", f"{stored:,}"))
    rows.append(("total", "", "", "", "", f"{dense_bytes:,}", f"{stored_bytes:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
