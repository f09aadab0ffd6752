"""The meeting of a group's members before each operation.

gloo kills any wait over 30 s and cannot tell a gradient from a checkpoint. So members first wait here, for
as long as the user allows, and compare what they have come for.
"""

from __future__ import annotations

import json
import select
import struct
import threading
import time
import zlib
from collections.abc import Callable

from autostrategy.comm.control.network import Network
from autostrategy.comm.control.wire import LABEL_BYTES, Connection, Frame, Kind
from autostrategy.comm.environment import has_own_core
from autostrategy.comm.errors import PeerError, name_ranks, too_late
from autostrategy.utils.host import is_overloaded

# How often a waiting member looks for news of a failure.
_TICK_SECONDS = 0.1
# How long a member that has nothing else to do stays awake for the answer.
_SPIN_SECONDS = 0.003


class Mismatch(PeerError):
    """The members came for different things. All of them learn so, which keeps them in step."""


class Rendezvous:
    """Members call the first one, which answers when all have come."""

    def __init__(self, network: Network, ranks: tuple[int, ...], name: str, timeout: Callable[[], float]):
        self._network, self._ranks, self._name, self._timeout = network, ranks, name, timeout
        self._rank = network.rank
        self._peers: dict[int, Connection] = {}
        self._broken: str | None = None
        self._may_spin = has_own_core()

    def hold(self, what: str, details: str, body: bytes = b"") -> list[bytes]:
        """Wait until every member has come with the same `what` and `details`; return their bodies."""
        if self._broken:
            raise PeerError(self._broken)
        self._network.check()
        label = f'"{what}" ({details})'.encode()
        if len(label) > LABEL_BYTES:
            label = b"%s... %08x" % (label[: LABEL_BYTES - 12], zlib.crc32(label))
        mine = Frame(Kind.HERE, label, body)
        try:
            if len(self._ranks) == 2:
                return self._meet_partner(what, mine)
            return self._lead(what, mine) if self._rank == self._ranks[0] else self._attend(what, mine)
        except Mismatch:
            raise
        except BaseException as error:
            # Frames may be under way, and would be taken for those of the next meeting.
            self._broken = f'an earlier wait in "{what}" was given up: {error}'
            raise

    def _meet_partner(self, what: str, mine: Frame) -> list[bytes]:
        """Two members need no go-between, which halves the delay."""
        first, second = self._ranks
        other = second if self._rank == first else first
        start = time.monotonic()
        connection = self._connect(other, what, start)
        # Bodies that both sent at once could fill the buffers of both.
        in_turn = self._rank == first and len(mine.body) > 4096
        if not in_turn:
            connection.send(Kind.HERE, mine.label, mine.body)
        self._spin(connection)
        while not connection.wait(_TICK_SECONDS):
            self._check([self._rank], [other], what, start)
        theirs = self._receive(other, what)
        if in_turn:
            connection.send(Kind.HERE, mine.label, mine.body)
        return self._compare({self._rank: mine, other: theirs})

    def _attend(self, what: str, mine: Frame) -> list[bytes]:
        leader, start = self._ranks[0], time.monotonic()
        connection = self._connect(leader, what, start)
        absent = [leader]
        connection.send(Kind.HERE, mine.label, mine.body)
        self._spin(connection)
        while True:
            while not connection.wait(_TICK_SECONDS):
                self._check([self._rank], absent, what, start)
            frame = self._receive(leader, what)
            if frame.kind == Kind.HERE:
                return _unpack(frame.body, len(self._ranks))
            if frame.kind == Kind.REFUSED:
                raise Mismatch(frame.body.decode())
            absent = json.loads(frame.body)

    def _spin(self, connection: Connection) -> None:
        # A background thread would take the core, and the interpreter's lock, from the work that it overlaps.
        if self._may_spin and threading.current_thread() is threading.main_thread() and not is_overloaded():
            connection.spin(_SPIN_SECONDS)

    def _lead(self, what: str, mine: Frame) -> list[bytes]:
        frames = self._collect(what, mine)
        try:
            bodies = self._compare(frames)
        except Mismatch as error:
            for connection in self._peers.values():
                connection.send(Kind.REFUSED, body=str(error).encode())
            raise
        packed = _pack(bodies)
        for connection in self._peers.values():
            connection.send(Kind.HERE, body=packed)
        return bodies

    def _collect(self, what: str, mine: Frame) -> dict[int, Frame]:
        frames, absent, start = {self._rank: mine}, list(self._ranks[1:]), time.monotonic()
        announced = 0
        while absent:
            poll, waiting = select.poll(), {}
            for rank in absent:
                if connection := self._peers.get(rank) or self._answer(rank, what):
                    poll.register(connection, select.POLLIN)
                    waiting[connection.fileno()] = rank
            events = poll.poll(_TICK_SECONDS * 1000 if len(waiting) == len(absent) else 10)
            for descriptor, _ in events:
                frames[waiting[descriptor]] = self._receive(waiting[descriptor], what)
                absent.remove(waiting[descriptor])
            if not events:
                self._check(sorted(frames), absent, what, start)
                if announced != len(absent):
                    # A member whose patience ends first would otherwise blame this rank.
                    announced = len(absent)
                    for rank in frames.keys() - {self._rank}:
                        self._peers[rank].send(Kind.ABSENT, body=json.dumps(absent).encode())
        return frames

    def _connect(self, rank: int, what: str, start: float) -> Connection:
        network = self._network
        while rank not in self._peers:
            if self._rank == self._ranks[0]:
                network.wait_for(lambda: network.caller(rank, self._name), _TICK_SECONDS)
                self._answer(rank, what)
            elif network.wait_for(lambda: rank in network.addresses, _TICK_SECONDS):
                try:
                    self._peers[rank] = network.call(rank, self._name)
                except OSError as error:
                    raise network.lost(rank, what) from error
            if rank not in self._peers:
                self._check([self._rank], [rank], what, start)
        return self._peers[rank]

    def _answer(self, rank: int, what: str) -> Connection | None:
        """On the first member: the connection of another, once that one has called."""
        connection = self._network.caller(rank, self._name)
        if connection:
            self._peers[rank] = connection
        elif rank in self._network.left:
            raise self._network.lost(rank, what)
        return connection

    def _receive(self, rank: int, what: str) -> Frame:
        try:
            return self._peers[rank].receive()
        except OSError:
            raise self._network.lost(rank, what) from None

    def _check(self, waiting: list[int], absent: list[int], what: str, start: float) -> None:
        self._network.check()
        for rank in absent:
            # A process can be slow to close its connections after it has said that it is leaving.
            if rank in self._network.left and rank in self._peers and not self._peers[rank].wait(2):
                raise self._network.lost(rank, what)
        if time.monotonic() - start > self._timeout():
            raise too_late(waiting, absent, what, self._timeout())

    def _compare(self, frames: dict[int, Frame]) -> list[bytes]:
        purposes: dict[bytes, list[int]] = {}
        for rank in self._ranks:
            purposes.setdefault(frames[rank].label, []).append(rank)
        if len(purposes) > 1:
            lines = [f"  {name_ranks(who)}: {label.decode(errors='replace')}" for label, who in purposes.items()]
            raise Mismatch(
                "ranks came for different operations; all must make the same calls in the same order\n"
                + "\n".join(lines)
            )
        return [frames[rank].body for rank in self._ranks]


def _pack(bodies: list[bytes]) -> bytes:
    if not any(bodies):
        return b""
    return struct.pack(f"!{len(bodies)}Q", *map(len, bodies)) + b"".join(bodies)


def _unpack(packed: bytes, count: int) -> list[bytes]:
    if not packed:
        return [b""] * count
    bodies, start = [], 8 * count
    for length in struct.unpack_from(f"!{count}Q", packed):
        bodies.append(packed[start : start + length])
        start += length
    return bodies
