"""Memory that the members of a group share, where they all run on one Linux host.

It is a file without a name, which the others reach through the first member's entry in /proc. So it needs no room in
/dev/shm, other users cannot open it, and it goes with the last process, however that ends.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autostrategy.utils.host import is_switched_off

SWITCH = "AUTOSTRATEGY_SHARED_MEMORY"

# meet(details, body) gives every member's body.
Meet = Callable[[str, bytes], list[bytes]]


def share(nbytes: int, is_first: bool, meet: Meet) -> np.ndarray | None:
    """The same bytes on every member, or None on every member."""
    places = meet("comparing hosts", _place())
    if not all(places) or len(set(places)) > 1:
        return None
    with contextlib.ExitStack() as files:
        memory, offer = None, b""
        if is_first:
            with contextlib.suppress(OSError):
                memory, offer = _create(nbytes, files)
        offer = meet("offering memory", offer)[0]
        if offer and not is_first:
            with contextlib.suppress(OSError, ValueError):
                memory = _attach(nbytes, offer, files)
        everyone = all(meet("sharing memory", b"" if memory is None else b"mapped"))
    return np.frombuffer(memory, np.uint8) if everyone and memory is not None else None


def _place() -> bytes:
    """What processes of one host and one container have in common; nothing if this one is not to share."""
    if is_switched_off(SWITCH) or not hasattr(os, "memfd_create"):
        return b""
    try:
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net", "mnt")]
        return repr((Path("/proc/sys/kernel/random/boot_id").read_text(), namespaces)).encode()
    except OSError:
        return b""


def _create(nbytes: int, files: contextlib.ExitStack) -> tuple[mmap.mmap, bytes]:
    name = f"autostrategy-{secrets.token_hex(16)}"
    descriptor = os.memfd_create(name)
    files.callback(os.close, descriptor)
    os.posix_fallocate(descriptor, 0, nbytes)  # a shortage is an error now, and not a bus error later
    path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
    return mmap.mmap(descriptor, nbytes), json.dumps([path, name]).encode()


def _attach(nbytes: int, offer: bytes, files: contextlib.ExitStack) -> mmap.mmap | None:
    path, name = json.loads(offer)
    # Clones of one virtual machine agree on their place, and there the path is some other process's file.
    if name not in os.readlink(path):
        return None
    descriptor = os.open(path, os.O_RDWR)
    files.callback(os.close, descriptor)
    return mmap.mmap(descriptor, nbytes)
