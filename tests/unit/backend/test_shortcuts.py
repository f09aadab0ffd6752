"""The shortcuts that tracing takes through Paddle's internals."""

import paddle
from paddle.jit.dy2static import convert_call_func, program_translator
from paddle.nn.layer import layers

from autostrategy.backend.capture.shortcuts import quick_tracing


class Scaling(paddle.nn.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def test_layers_of_one_class_are_translated_once_and_keep_their_own_settings(monkeypatch):
    translated, translate = [], program_translator.ast_to_func
    monkeypatch.setattr(program_translator, "ast_to_func", lambda root, f: translated.append(f) or translate(root, f))
    parts = [Scaling(factor) for factor in (2.0, 3.0, 5.0)]

    def forward(x):
        for part in parts:
            x = part(x)
        return x

    before = layers.name_struct, convert_call_func.is_unsupported, convert_call_func.convert_to_static
    with quick_tracing():
        traced = paddle.jit.to_static(forward, full_graph=True)
        assert traced(paddle.ones([])).item() == 30
    assert sum(function.__qualname__ == "Scaling.forward" for function in translated) == 1
    assert not any(op.has_attr("struct_name") for op in traced.concrete_program.main_program.global_block().ops)
    assert (layers.name_struct, convert_call_func.is_unsupported, convert_call_func.convert_to_static) == before


FACTOR = 2.0


def test_a_later_trace_reuses_the_translation_with_the_values_of_its_own_time(monkeypatch):
    translated, translate = [], program_translator.ast_to_func
    monkeypatch.setattr(program_translator, "ast_to_func", lambda root, f: translated.append(f) or translate(root, f))

    def traced(offset):
        def forward(x, power=2):
            return (x * FACTOR + offset) ** power

        with quick_tracing():
            return paddle.jit.to_static(forward, full_graph=True)(paddle.ones([])).item()

    assert traced(1.0) == 9
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert traced(2.0) == 25 and len(translated) == 1
