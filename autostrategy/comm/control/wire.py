"""Control connections: fixed-size frames over TCP, each with an optional body."""

from __future__ import annotations

import contextlib
import enum
import os
import select
import socket
import struct
import threading
import time
import weakref
from typing import NamedTuple

from autostrategy.comm.environment import Address

LABEL_BYTES = 247
# The rest of a frame follows its first byte at once, so a pause this long means that the peer is lost.
STALL_SECONDS = 25

_HEADER = struct.Struct(f"!BQ{LABEL_BYTES}s")
_open: weakref.WeakSet[Connection] = weakref.WeakSet()


class Kind(enum.IntEnum):
    HELLO = 1  # opens a connection
    HERE = 2  # a member has come to a meeting, or the first member lets the others go on
    ABSENT = 3  # the members that a meeting still lacks
    REFUSED = 4  # why a meeting did not take place
    JOINED = 5  # the addresses of ranks
    LEFT = 6  # a rank has exited
    FAILED = 7  # why the job is ending


class Frame(NamedTuple):
    kind: int
    label: bytes
    body: bytes


class Connection:
    """Any thread may send; one at a time receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's own timeout, unlike Python's, costs no extra system call for each frame.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", STALL_SECONDS, 0))
        self._socket = sock
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        _open.add(self)

    @classmethod
    def to(cls, address: Address) -> Connection:
        return cls(socket.create_connection(address, STALL_SECONDS))

    def fileno(self) -> int:
        return self._socket.fileno()

    def keep_alive(self) -> None:
        """Notice within 20 s a host that vanishes without closing anything."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 3), ("TCP_KEEPCNT", 5)):
            if hasattr(socket, option):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, kind: Kind, label: bytes = b"", body: bytes = b"") -> None:
        """Never raises for a lost peer: the next `receive` does, after any frames that it left."""
        with self._sending:
            try:  # noqa: SIM105
                self._socket.sendall(_HEADER.pack(kind, len(body), label) + body, socket.MSG_NOSIGNAL)
            except OSError:
                pass

    def wait(self, seconds: float) -> bool:
        """Whether a frame, or the end of the connection, came in this time."""
        return bool(self._poll.poll(seconds * 1000))

    def spin(self, seconds: float) -> None:
        """Like `wait`, but awake: waking a core takes longer than most meetings."""
        deadline = time.monotonic() + seconds
        while not self._poll.poll(0) and time.monotonic() < deadline:
            os.sched_yield()

    def receive(self, max_body: int | None = None) -> Frame:
        """The next frame. Raises OSError if the peer is gone."""
        kind, length, label = _HEADER.unpack(self._read(_HEADER.size))
        if max_body is not None and length > max_body:
            raise ConnectionError("the frame is too long")
        return Frame(kind, label.rstrip(b"\0"), self._read(length) if length else b"")

    def _read(self, count: int) -> bytes:
        parts = []
        while count:
            part = self._socket.recv(count, socket.MSG_WAITALL)
            if not part:
                raise ConnectionError("the peer closed the connection")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.close()


def _close_inherited() -> None:
    # A data loader's worker that held these open would hide its parent's death from the peers.
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
