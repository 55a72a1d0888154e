"""Plans a whole graph, for inference and for training, and returns its results to their places."""

from collections.abc import Sequence
from typing import Any

from keras_seqops._layout import Layout, Tensor
from keras_seqops._models import rules  # noqa: F401
from keras_seqops._models.frames import Frame, Run, moved_axis
from keras_seqops._models.graph import Graph, Value
from keras_seqops._models.masks import mask_of, with_mask
from keras_seqops._models.padding import Padding
from keras_seqops._models.planner import FoundPadding, Planner
from keras_seqops._models.program import Program, Slot
from keras_seqops._primitives.move import move


class Conversion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.padding: dict[Value, Padding] = {}
        self.programs: dict[bool, Program] = {}
        self.unknown: list[str] = []
        self.described: set[Value] = set()  # the inputs whose padding is known, now or later
        self._openings: dict[Any, Any] = {}

    def own_padding(self) -> dict[Value, Padding]:
        """What the model's own layers mark."""
        self.plan({}, {}, modes=(False,))
        return {x: padding for x, padding in self.padding.items() if padding.carrier is x}

    def plan(
        self,
        padding: dict[Value, Padding],
        sizes: dict[Value, int],
        modes: Sequence[bool] = (False, True),
    ) -> None:
        self.padding = dict(padding)
        while True:
            try:
                return self._plan_once(sizes, modes)
            except FoundPadding as news:
                assert not news.found.keys() <= self.padding.keys()
                self.padding.update(news.found)

    def _plan_once(self, sizes: dict[Value, int], modes: Sequence[bool]) -> None:
        unknown = []
        for training in modes:
            planner = Planner(self.padding, sizes, self._openings, training)
            inputs = planner.enter(self.graph.inputs)
            outputs = planner.graph(self.graph, inputs)
            self.programs[training] = Program(inputs, planner.steps, outputs)
            unknown += planner.unknown
            self.described = planner.described
        self.unknown = list(dict.fromkeys(unknown))

    def __call__(self, inputs: Sequence[Tensor], training: bool) -> list[Tensor]:
        program, run = self.programs[training], Run()
        results = program(run, inputs)
        return [placed(run, slot, x) for slot, x in zip(program.outputs, results, strict=True)]


def places_of(frame: Frame) -> Layout:
    return frame.places or frame.at_the_end()


def placed(run: Run, slot: Slot, x: Tensor) -> Tensor:
    """Padded with zeros, with each step in its place, and with its Keras mask."""
    if not slot.times:
        return x if run.spoilt is None else with_mask(run.marked(x), mask_of(x))
    if not slot.is_packed:
        for axis, timeline in slot.times.items():
            frame = run[timeline]
            x = moved_axis(
                move(moved_axis(x, axis, 1), frame.at_the_end(), places_of(frame)), 1, axis
            )
        return run.marked(x)
    frame = run[slot.timeline]
    target, fine = places_of(frame), mask_of(x) if slot.has_fine_mask else None
    mask = frame.mask(target) if fine is None else frame.unpack(fine, slot.axis, target)
    return with_mask(
        run.marked(frame.unpack(x, slot.axis, target)), mask if slot.axis == 1 else None
    )
