"""Runs a converted subclassed model, whose inputs only a call shows, as code without a rule."""

from collections.abc import Hashable
from typing import Any

import keras

from keras_seqops._backends import arrays, tracing
from keras_seqops._layout import Tensor
from keras_seqops._models import private
from keras_seqops._models.graph.calls import Call, Graph, Value, has_graph, is_tensor, spec_of
from keras_seqops._models.graph.flag import current_flag
from keras_seqops._models.graph.overrides import fixed, overridden
from keras_seqops._models.graph.settings import describe
from keras_seqops._models.plan import diagnostics
from keras_seqops._models.plan.conversion import Conversion
from keras_seqops._models.plan.options import Options
from keras_seqops._models.training import lengths
from keras_seqops._models.training.inputs import Inputs


class SubclassedRunner:
    """Stands for the `call` of `stock`."""

    has_second_axis = False  # it declares no axes

    def __init__(self, stock: keras.Model, options: Options) -> None:
        # The outer call has seen to the regularizer.
        self._stock, self._options = overridden(stock, activity_regularizer=fixed(None)), options
        self._conversions: dict[Hashable, Conversion | None] = {}
        self._has_run = False

    def is_outdated(self) -> bool:
        """A `Sequential` gets its graph when it is built."""
        return has_graph(self._stock)

    def with_masks(self, specs: Any) -> Any:
        return specs

    def _is_built(self) -> bool:
        return self._has_run or all(layer.built for layer in private.layers_in(self._stock)[1:])

    @tracing.as_written
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = keras.tree.flatten((args, kwargs))
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in leaves)
        is_first = private.is_building() and not self._is_built()
        if is_symbolic or is_first or not any(map(is_tensor, leaves)):
            self._has_run |= is_first
            return self._stock.call(*args, **kwargs)
        flag = kwargs.get("training", current_flag())
        if not self._is_built():
            with keras.StatelessScope():  # reading needs the layers built
                self._stock.call(*args, **kwargs)
        self._has_run = True
        kwargs.pop("training", None)
        if not any(map(is_tensor, keras.tree.flatten(kwargs.get("mask")))):
            kwargs.pop("mask", None)  # Keras's own, which says nothing
        return self._run(_as_tensors(args), _as_tensors(kwargs), flag)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None) -> Any:
        conversion = tracing.uncompiled(self.conversion_for)(args, kwargs)
        if conversion is not None:
            tensors = list(filter(is_tensor, keras.tree.flatten((args, kwargs))))
            pairs = zip(*map(keras.tree.flatten, (args[:1], lengths.of_inputs())), strict=False)
            return conversion(tensors, training, [known for x, known in pairs if is_tensor(x)])
        raise ValueError(
            f"`unpad` cannot learn the outputs of {self._stock.name!r}, which fails on the "
            "examples that it was given. Convert `keras.Model(inputs, model(inputs))` instead."
        )

    def read(self, x: Any, like: Any) -> Inputs | None:
        """Matches the leaves of `x` with the inputs. `like` is a batch of that structure."""
        like = _as_tensors(like)
        if not self._is_built():  # without the weights, which JAX may be holding elsewhere
            keras.Model.compute_output_spec(self._stock, keras.tree.map_structure(spec_of, like))
            self._has_run = True
        conversion = self.conversion_for((like,), {})
        pairs = zip(keras.tree.flatten(x), keras.tree.flatten(like), strict=True)
        leaves = [leaf for leaf, own in pairs if is_tensor(own)]
        if conversion is None:
            return None
        return Inputs(conversion, dict(zip(conversion.graph.inputs, leaves, strict=True)))

    def conversion_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Conversion | None:
        """A model that takes no other width than that of this batch is converted for that one."""
        return self._conversion(args, kwargs, False) or self._conversion(args, kwargs, True)

    def _conversion(self, args: Any, kwargs: Any, is_fixed: bool) -> Conversion | None:
        leaves = keras.tree.flatten_with_path((args, kwargs))
        tensors = {_name(path): x for path, x in leaves if is_tensor(x)}
        free = () if is_fixed else self._sequences(tensors)
        inputs = {name: _value(x, name in free) for name, x in tensors.items()}
        key = (
            tuple((name, x.shape, x.dtype) for name, x in inputs.items()),
            tuple((path, describe(x)) for path, x in leaves if not is_tensor(x)),
        )
        if key not in self._conversions:
            given = [inputs[_name(path)] if is_tensor(x) else x for path, x in leaves]
            call = Call(self._stock, *keras.tree.pack_sequence_as((args, kwargs), given))
            conversion = Conversion(Graph(list(inputs.values()), [call], None), self._options.exact)
            self._options.start(conversion, inputs)
            is_known = conversion.plan_for(False).program.outputs is not None
            if is_known:
                diagnostics.check(conversion, inputs, self._options)
                diagnostics.warn(conversion)
            self._conversions[key] = conversion if is_known else None
        return self._conversions[key]

    def _sequences(self, tensors: dict[str, Tensor]) -> set[str]:
        """The inputs whose width may vary."""
        settings = [x for x in self._options.padding.values() if isinstance(x, dict)]
        mask = self._options.mask
        named = {name for setting in settings for name in setting}
        named |= set(mask.values()) if isinstance(mask, dict) else {mask}
        shapes = {n: arrays.static_shape(x) for n, x in tensors.items() if len(x.shape) > 1}
        found = {
            n
            for n, shape in shapes.items()
            if len(shape) > 2 or "float" not in arrays.dtype(tensors[n])
        }
        found = (found - named) or set(shapes) - named
        if isinstance(mask, str) and mask in shapes:
            found = {name for name in found if shapes[name][1] in (None, shapes[mask][1])}
        elif settings:
            found = {
                name
                for name in found
                if len(shapes[name]) == 2 and "int" in arrays.dtype(tensors[name])
            }
        if len(found) > 1:  # one number for each sequence is none
            found = {name for name in found if shapes[name][1:] != (1,)} or found
        return (found | named) - self._options.without_padding


def _name(path: tuple[Any, ...]) -> str:
    """The key in a dict, or the place in a list, within the first argument."""
    within_first = path[2:] if path[:2] == (0, 0) else ("argument", *path[1:])
    return ".".join(map(str, within_first)) or "0"


def _value(x: Tensor, is_sequence: bool) -> Value:
    shape = arrays.static_shape(x)
    free = (0, 1) if is_sequence else (0,)
    return Value(tuple(None if a in free else n for a, n in enumerate(shape)), arrays.dtype(x))


def _as_tensors(tree: Any) -> Any:
    return keras.tree.map_structure(lambda x: arrays.convert(x) if is_tensor(x) else x, tree)
