"""Returns the results of a program to their places."""

from typing import Any

from keras_seqops._backends import arrays
from keras_seqops._layout import Kind, Layout, Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.masks import mask_of, with_mask
from keras_seqops._models.program.packing import Packing
from keras_seqops._models.program.run import Run
from keras_seqops._models.program.steps import Slot
from keras_seqops._models.program.timelines import Timeline


def places_of(packing: Packing) -> Layout:
    return packing.places or packing.at_the_end()


def follow_input(run: Run, timeline: Timeline) -> None:
    """In an output as wide as the input, a sequence with as many steps gets the input's places."""
    packing, source = run[timeline], run[timeline.input]
    if packing is source or source.places is None or source.places.kind is not Kind.MASK:
        return
    width, given = packing.width, source.mask(source.places)
    keeps = arrays.equal(packing.lengths, source.lengths)
    if not (isinstance(width, int) and isinstance(source.width, int)):
        last = arrays.as_index(source.width) - 1
        keeps = keeps & arrays.equal(arrays.as_index(width) - 1, last)
        given = arrays.take(given, arrays.clip(arrays.arange(width), 0, last), 1)
    elif width != source.width:
        return
    mask = arrays.select(keeps, given, packing.mask())
    packing.places = packing.at_the_end()._replace(kind=Kind.MASK, tensor=mask)


def placed(run: Run, slot: Any, x: Tensor) -> Tensor:
    """Padded with zeros, with each step in its place, and with its Keras mask."""
    if not isinstance(slot, Slot):
        return x
    if not slot.times:
        return x if run.invalid is None else with_mask(run.marked(x), mask_of(x))
    if not slot.is_packed:
        for axis, timeline in slot.times.items():
            packing = run[timeline]
            x = packing.moved(
                packing.fitted(x, axis), axis, packing.at_the_end(), places_of(packing)
            )
        return run.marked(x)
    packing = run[slot.timeline]
    target, fine = places_of(packing), mask_of(x) if slot.has_fine_mask else None
    mask = packing.mask(target) if fine is None else packing.unpack(fine, slot.axis, target)
    result = private.with_logits(x, lambda x: run.marked(packing.unpack(x, slot.axis, target)))
    return private.with_logits(result, lambda x: with_mask(x, mask if slot.axis == 1 else None))
