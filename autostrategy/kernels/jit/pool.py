"""Threads that take the parts of a kernel's call without Python. Waking one of Python's takes as long as most kernels.

A *job* is a block of words that starts with a function and a number of parts. The function is called with the job and
the index of a part. The caller takes parts too, so a thread that is asleep or has lost its core delays nothing.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from autostrategy.kernels.jit import machine_code
from autostrategy.utils.host import is_overloaded

ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
_PATIENCE = 4000  # times that an idle thread yields before it sleeps: a few milliseconds, which outlast Python's pauses

_SOURCE = """
%Board = type { i64, i64, i64, ptr }  ; the parts that are untaken, unfinished and failed, and the job
%Job = type { ptr, i64 }

declare i32 @sched_yield()

define internal void @run(ptr %board, ptr %job, i64 %index) {
  %function = load ptr, ptr %job
  %status = call i32 %function(ptr %job, i64 %index)
  %failure = zext i32 %status to i64
  %failed = getelementptr %Board, ptr %board, i32 0, i32 2
  atomicrmw or ptr %failed, i64 %failure monotonic
  %unfinished = getelementptr %Board, ptr %board, i32 0, i32 1
  atomicrmw sub ptr %unfinished, i64 1 release
  ret void
}

; The job is read once a part is taken, as until then it may end and another begin.
define internal i1 @help(ptr %board) {
  %untaken = load atomic i64, ptr %board monotonic, align 8
  %is_idle = icmp eq i64 %untaken, 0
  br i1 %is_idle, label %idle, label %take
take:
  %fewer = sub i64 %untaken, 1
  %exchange = cmpxchg ptr %board, i64 %untaken, i64 %fewer acquire monotonic
  %is_taken = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_taken, label %work, label %busy
work:
  %posted = getelementptr %Board, ptr %board, i32 0, i32 3
  %job = load ptr, ptr %posted
  %count = getelementptr %Job, ptr %job, i32 0, i32 1
  %parts = load i64, ptr %count, align 1
  %index = sub i64 %parts, %untaken
  call void @run(ptr %board, ptr %job, i64 %index)
  br label %busy
busy:
  ret i1 true
idle:
  call i32 @sched_yield()
  ret i1 false
}

define i64 @share(ptr %board, ptr %job, i64 %parts) {
  %unfinished = getelementptr %Board, ptr %board, i32 0, i32 1
  %failed = getelementptr %Board, ptr %board, i32 0, i32 2
  %posted = getelementptr %Board, ptr %board, i32 0, i32 3
  store i64 %parts, ptr %unfinished
  store i64 0, ptr %failed
  store ptr %job, ptr %posted
  %others = sub i64 %parts, 1
  store atomic i64 %others, ptr %board release, align 8
  call void @run(ptr %board, ptr %job, i64 0)
  br label %check
check:
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %is_done = icmp eq i64 %left, 0
  br i1 %is_done, label %done, label %wait
wait:
  call i1 @help(ptr %board)
  br label %check
done:
  %failure = load i64, ptr %failed
  ret i64 %failure
}

define void @serve(ptr %board, i64 %patience) {
start:
  br label %look
look:
  %waited = phi i64 [ 0, %start ], [ %next, %look ]
  %helped = call i1 @help(ptr %board)
  %longer = add i64 %waited, 1
  %next = select i1 %helped, i64 0, i64 %longer
  %is_patient = icmp slt i64 %next, %patience
  br i1 %is_patient, label %look, label %sleep
sleep:
  ret void
}
"""

_Board = ctypes.c_int64 * 16  # with room to spare, so that nothing else is written in its cache line


@functools.cache
def _functions() -> tuple[Callable[..., int], Callable[..., None]]:
    share, serve = machine_code.assembled(_SOURCE, ("share", "serve"))
    word, board = ctypes.c_int64, ctypes.c_void_p
    return ctypes.CFUNCTYPE(word, board, ctypes.c_char_p, word)(share), ctypes.CFUNCTYPE(None, board, word)(serve)


class Pool:
    """Its threads start with the first job."""

    def __init__(self, threads: int) -> None:
        self.threads = threads  # with the caller's
        self._board, self._turn = _Board(), threading.Lock()
        self._bells: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._asleep: list[Any] = [
            threading.Thread(target=self._serve, name="autostrategy-kernel", daemon=True) for _ in range(threads - 1)
        ]
        self._started: list[threading.Thread] = []

    def share(self, job: bytes, parts: int) -> int:
        """Returns 0 if every part did."""
        share = _functions()[0]
        if self._turn.locked():  # another thread's job has the helpers, or this one is a part of such a job
            return share(_Board(), job, parts)
        with self._turn:
            while self._asleep:
                if thread := self._asleep.pop():
                    self._started.append(thread)
                    thread.start()
                else:
                    self._bells.put(True)
            return share(self._board, job, parts)

    def close(self) -> None:
        """No thread may be in the machine code when Python frees it."""
        with self._turn:
            for _ in self._started:
                self._bells.put(False)
            while self._started:
                self._started.pop().join()

    def _serve(self) -> None:
        is_wanted = True
        while is_wanted:
            _functions()[1](self._board, 1 if is_overloaded() else _PATIENCE)
            self._asleep.append(None)
            is_wanted = self._bells.get()


current = Pool(1)


def start(threads: int) -> None:
    global current
    current = Pool(threads)


atexit.register(lambda: current.close())
if hasattr(os, "register_at_fork"):  # a forked child inherits the pool but not its threads
    os.register_at_fork(after_in_child=lambda: start(current.threads))
