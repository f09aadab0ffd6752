"""Numbers of bytes and of seconds, as people write and read them."""

import re

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?(b?)(/s)?", re.IGNORECASE)


def read_bytes(size: object) -> int:
    """From a number, or a text such as 80GiB, 1.5 TB or, as networks are sold, 200Gb/s."""
    found = _SIZE.fullmatch(str(size).strip())
    if found is not None and len(found[1]) < 150:
        number, prefix, binary, unit, per_second = found.groups()
        bits = 8 if unit == "b" and per_second and not (prefix or "").islower() else 1
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        if nbytes := round(float(number) * (1024 if binary else 1000) ** power / bits):
            return nbytes
    raise ValueError(f"expected a size above 0 such as 80GiB, 500MB or 8e10, got {str(size)[:40]!r}")


def show_bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def show_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{1e3 * seconds:.0f} ms" if seconds >= 0.1 else f"{round(1e3 * seconds, 4):.3g} ms"
