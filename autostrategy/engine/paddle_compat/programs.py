"""An Engine's graphs as PIR programs: to look at, and to export."""

from collections.abc import Sequence
from typing import Any

import paddle

from autostrategy.backend import inference, modes
from autostrategy.backend.capture.model import Spec
from autostrategy.backend.lower import executor
from autostrategy.comm import launched
from autostrategy.engine.batch import Batch, placeholder
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.paddle_compat.cost import Cost
from autostrategy.engine.paddle_compat.manual_loop import Manual
from autostrategy.engine.runner import MODES
from autostrategy.errors import ModelError
from autostrategy.graph import Graph


class Programs(Manual):
    _serial: dict[Any, inference.Forward]  # a program's values are valid only while it is kept

    def _specs_in(self, mode: str) -> tuple[Spec, ...]:
        before = self._mode
        try:
            self.to_mode(mode)
            return tuple(spec for spec in self._known_specs() if not spec.is_label or mode != "predict")
        finally:
            self._mode = before

    def cost(
        self,
        inputs_spec: Any = None,
        labels_spec: Any = None,
        mode: str | None = None,
        *,
        world_size: int | None = None,
    ) -> Cost:
        """The predicted time and memory of one batch: of these shapes, or else of the last or the prepared one."""
        mode = mode or self._mode
        if mode not in MODES:
            raise ModelError(f"mode is {mode!r}; choose one of {', '.join(MODES)}")
        if self._trainer is not None:
            raise ModelError("this engine has a static program and no model; use the dry_run of auto.parallelize")
        batch = self._blank(mode) if inputs_spec is None else Batch.of(inputs_spec, labels_spec)
        batch = batch.without_labels() if mode == "predict" else batch
        return Cost.of(DryRun(self._session, batch, world_size or launched()[1], None, None, mode, timed=True))

    def _blank(self, mode: str) -> Batch:
        """A batch of the known shapes, with 1 for an open size."""
        specs = tuple(spec._replace(shape=tuple(map(abs, spec.shape))) for spec in self._specs_in(mode))
        return Batch(tuple(self._names(specs)), tuple(placeholder(s.shape, s.dtype) for s in specs), specs)

    def get_dist_main_program(self, mode: str) -> Any:
        """Paddle's ops in this rank's forward and backward pass over one micro-batch. Every rank must ask.

        What the runtime supplies, such as weights and the results of collectives, is an input of the program.
        """
        session = self._session
        with modes.eager():
            plan = session.plan
            if self._trainer is None or plan is None:
                plan = session.prepare(mode, self._blank(mode), outputs=bool(self._metrics) or mode == "predict")[1][0]
        chunks = plan.chunks(session.axes.stage)
        ops = [op for op in plan.graph.ops if op.stage in chunks and not op.primitive]
        made, inside = dict.fromkeys(value for op in ops for value in op.results), set(ops)
        inputs = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        reported = {output.value for output in plan.graph.outputs.values()}
        outputs = [v for v in made if v in reported or not inside.issuperset(plan.graph.users.get(v, ()))]
        return executor.lower(ops, list(inputs), outputs)

    def _forward(self, mode: str) -> inference.Forward:
        specs, model = self._specs_in(mode), self._session.model
        key = mode, specs, model.condition(), tuple(self._names(specs))
        if key not in self._serial:
            self._serial[key] = inference.build(model.trace(mode, specs), self._names(specs))
        return self._serial[key]

    def get_serial_main_program(self, mode: str) -> Any:
        """The one-device forward program, before any pass."""
        return self._loss.block.program if self._trainer else self._forward(mode).program

    def get_dist_startup_program(self, mode: str) -> Any:
        """Empty: the engine places the weights itself."""
        return paddle.static.Program()

    get_serial_startup_program = get_dist_startup_program

    @property
    def main_program(self) -> Any:
        return self.get_dist_main_program(self._mode)

    @property
    def serial_main_program(self) -> Any:
        return self.get_serial_main_program(self._mode)

    @property
    def startup_program(self) -> Any:
        return self.get_dist_startup_program(self._mode)

    serial_startup_program = startup_program

    @property
    def dist_context(self) -> Any:
        raise AttributeError("there is no DistributedContext here; engine.dry_run(...) shows how tensors are placed")

    def get_feed_name_list(self) -> list[str]:
        return self._names(self._specs_in(self._mode))

    def get_feed_list(self) -> list[Any]:
        return [*self.inputs, *self.labels]

    @property
    def feed_vars(self) -> dict[str, list[Any]]:
        """Values of `serial_main_program`, as are those of `fetch_vars`."""
        feeds, specs = self._forward(self._mode).feeds, self._specs_in(self._mode)
        read = [(feeds[name], spec) for name, spec in zip(self._names(specs), specs) if name in feeds]
        return {key: [v for v, spec in read if spec.is_label == (key == "labels")] for key in ("inputs", "labels")}

    @property
    def fetch_vars(self) -> dict[str, list[Any]]:
        outputs, starts = self._forward(self._mode).outputs, {"outputs": "output", "loss": "loss", "fetches": "fetch"}
        return {key: [v for name, v in outputs.items() if name.startswith(start)] for key, start in starts.items()}

    @property
    def inputs(self) -> list[Any]:
        return self.feed_vars["inputs"]

    @property
    def labels(self) -> list[Any]:
        return self.feed_vars["labels"]

    def _inference_graph(self) -> tuple[Graph, list[str]]:
        """The batch dimension is open, and so is any that `prepare` left open, unless the model needs them fixed."""
        if self._trainer is not None:
            return super()._inference_graph()
        seen = self._specs_in("predict")
        specs = [spec for spec in self._declared.values() if not spec.is_label] or seen
        try:
            graph = self._predicting(
                [s._replace(shape=(-1, *s.shape[1:])) if s.has_rows and s.shape else s for s in specs]
            )
        except ModelError:
            specs, graph = seen, self._predicting(seen)
            shapes = ", ".join(str(list(spec.shape)) for spec in seen)
            self._session.note(f"the model does not trace with an open batch size, so its export takes only {shapes}")
        return graph, self._names(specs)

    def _predicting(self, specs: Sequence[Spec]) -> Graph:
        graph = self._session.model.trace("predict", specs)
        return inference.with_outputs(graph, [name for name in graph.outputs if name.startswith("output")])
