"""Compiled kernels as object files: kept on disk, and linked into this process by LLVM."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from autostrategy.utils.cache_lock import cache_lock

ENTRY = "kernel"

# The modules whose code is compiled into other modules' kernels.
_SHARED = (
    "declare definitions entry formats numba_compiler numba_pipeline machine_code vector "
    "blocked dropout elementary filter_grads nonlinearities row_steps tiles windows"
).split()
_HERE = Path(__file__).parents[1]
_LONGEST_COMPILE_SECONDS = 60

_linking = threading.Lock()
_engines: dict[Hashable, Any] = {}  # each owns its kernel's code


def address(function: Callable[..., Any], variant: str, build: Callable[[], bytes]) -> int:
    """Where the code of this `variant` starts. `build` makes its object file, unless a sound one is on disk."""
    with _linking:
        if (function, variant) not in _engines:
            engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
            engine.add_object_file(binding.ObjectFileRef.from_data(_cached(function, variant, build)))
            engine.finalize_object()
            _engines[function, variant] = engine
        return _engines[function, variant].get_function_address(ENTRY)


def assembled(source: str, names: Sequence[str]) -> list[int]:
    """Where these functions of a module in LLVM's language start."""
    with _linking:
        if source not in _engines:
            machine = target_machine()
            _engines[source] = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
            _engines[source].finalize_object()
        return [_engines[source].get_function_address(name) for name in names]


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu, features = _processor()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


def has_feature(name: str) -> bool:
    return f"+{name}" in _processor()[2].split(",")


@functools.cache
def _processor() -> tuple[str, str, str]:
    features = ""
    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
        features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _cached(function: Callable[..., Any], variant: str, build: Callable[[], bytes]) -> bytes:
    module = function.__module__.rpartition(".")[2]
    # Hosts that share a folder may differ in their processors.
    target = hashlib.sha256(repr((variant, _processor(), llvmlite.__version__)).encode()).hexdigest()[:12]
    paths = [folder / f"{module}.{function.__name__}.{target}.kernel" for folder in _folders()]

    def seal(code: bytes) -> bytes:
        """Fits neither damaged code nor that of other sources."""
        return hashlib.sha256(_sources(module) + code).digest()

    def stored() -> bytes | None:
        for path in paths:
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                if content[:32] == seal(content[32:]):
                    return content[32:]
        return None

    if code := stored():
        return code
    # The ranks of a host all come here at once. One compiles, and the others take its code.
    with cache_lock([path.with_suffix(".lock") for path in paths], _LONGEST_COMPILE_SECONDS):
        if not (code := stored()):
            code = build()
            any(_saved(path, seal(code) + code) for path in paths)
    return code


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "autostrategy")]
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [_HERE / "__pycache__", *([users / "autostrategy"] if users.is_absolute() else [])]


def _sources(module: str) -> bytes:
    return b"".join(_SOURCES[name] for name in (*_SHARED, module))


# Read with the imports, so that code compiled after an upgrade is not sealed as the new version's.
_SOURCES = {path.stem: hashlib.sha256(path.read_bytes()).digest() for path in _HERE.rglob("*.py")}


def _saved(path: Path, content: bytes) -> bool:
    """Whole or not at all, since ranks fill the cache at the same time."""
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True
