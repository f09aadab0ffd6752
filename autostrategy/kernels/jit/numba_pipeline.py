"""numba as a front end only. Left alone, it optimizes and generates machine code for every helper, and again for each
function that calls it. A kernel needs that once, as a whole.
"""

import functools
from typing import Any

from numba.core import codegen, compiler


class _Library(codegen.JITCodeLibrary):
    """Code that is linked, but neither optimized nor loaded."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _Codegen(codegen.JITCPUCodegen):
    _library_class = _Library

    def set_env(self, name: str, environment: Any) -> None:
        """No code is loaded that could hold it."""


@functools.cache
def _codegen() -> Any:
    return _Codegen("autostrategy")


class FrontEnd(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _codegen().create_library(function.__name__)
        return super().compile_extra(function)


def optimize(module: Any) -> None:
    passes, builder = _codegen()._module_pass_manager()
    passes.run(module, builder)
