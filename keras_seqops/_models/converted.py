"""A converted model: the user's model, with `Converted` put in front of its class.

Keras rebuilds a model from its class and config alone, so the conversion has to show in both. The
registered name and the config key are part of the saved format.
"""

import functools
import os
import types
from collections.abc import Callable
from typing import Any, cast

import keras

from keras_seqops._backends import tracing
from keras_seqops._models import private
from keras_seqops._models.functional import GraphRunner
from keras_seqops._models.graph.calls import has_graph, stock_of
from keras_seqops._models.graph.overrides import class_behind, fixed, subclass
from keras_seqops._models.plan.options import Options
from keras_seqops._models.subclassed import SubclassedRunner
from keras_seqops._models.training import lengths
from keras_seqops._models.training.loops import Loops

_KEY = "keras_seqops"
_register = keras.saving.register_keras_serializable(package="keras_seqops", name="Converted")
_NO_HDF5 = (
    "A converted model cannot be saved as `.h5`, which would load without its conversion. Save it "
    "as `.keras`, or its weights as `.weights.h5`."
)


@_register
class Converted(Loops):
    """The methods in which a converted model differs from its stock class."""

    _stock_class: Any
    _unpad_options: Options
    _remat_mode = fixed(None)  # its layers have theirs, and planning must not be run again

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A model that is built anew is a stock model."""
        return cls._stock_class(*args, **kwargs)

    def _runner(self: Any) -> GraphRunner | SubclassedRunner:
        """Made on first use, since Keras builds some models only after loading them."""
        runner = vars(self).get("_unpad_runner")
        if runner is None or runner.is_outdated():
            runner = tracing.uncompiled(_runner_for)(stock_of(self), self._unpad_options)
            vars(self)["_unpad_runner"] = runner
        return runner

    @tracing.as_written
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with lengths.of_call(self, args) as args:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]

    @tracing.as_written
    def stateless_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """It does not go through `__call__`. Its first two arguments are the variables."""
        with lengths.of_call(self, args[2:]) as inputs:
            return super().stateless_call(*args[:2], *inputs, **kwargs)  # type: ignore[misc]

    def compute_output_spec(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._runner().with_masks(super().compute_output_spec(*args, **kwargs))  # type: ignore[misc]

    def get_config(self: Any) -> dict[str, Any]:
        if private.is_saving_hdf5():
            raise ValueError(_NO_HDF5)
        kind = class_behind(self._stock_class)
        name = {
            "module": "keras" if kind is keras.Sequential else kind.__module__,
            "class_name": kind.__name__,
            "registered_name": None
            if kind is keras.Sequential
            else keras.saving.get_registered_name(kind),
        }
        own = {"model": name, **self._unpad_options.config()}
        return {**stock_of(self).get_config(), _KEY: own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        config = dict(config)
        options = dict(config.pop(_KEY, {}))
        name = options.pop("model", None)
        if cls is Converted:
            model = keras.saving.deserialize_keras_object(
                {**name, "config": config}, custom_objects
            )
        else:
            with keras.saving.custom_object_scope(custom_objects or {}):
                model = cls._stock_class.from_config(config)
        return convert(model, Options(**options)) if name else model

    def __reduce__(self: Any) -> Any:
        """Keras would name this class, which pickle cannot import."""
        function, *rest = cast(Any, super()).__reduce__()
        is_of_class = getattr(function, "__self__", None) is type(self)
        return getattr(keras.Model, function.__name__) if is_of_class else function, *rest

    def build_from_config(self: Any, config: dict[str, Any]) -> None:
        stock_of(self).build_from_config(config)
        self._runner()

    def save(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):  # before Keras empties the file
            raise ValueError(_NO_HDF5)
        return super().save(filepath, *args, **kwargs)  # type: ignore[misc]

    def load_weights(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        from keras_seqops._models import old_files  # which is built on this module

        if isinstance(filepath, (str, os.PathLike)) and old_files.has_old_layout(filepath):
            return old_files.load_weights(self, filepath, *args, **kwargs)
        return super().load_weights(filepath, *args, **kwargs)  # type: ignore[misc]

    @property
    def compiled(self: Any) -> bool:
        """`clone_model` has no hook, and may not keep the class. It reads this of the original."""
        if tracing.can_run_eagerly() and (clone := private.clone_being_made(self)) is not None:
            convert(clone, self._unpad_options)
        return vars(self)["compiled"]

    @compiled.setter
    def compiled(self, value: bool) -> None:
        vars(self)["compiled"] = value


def _runner_for(stock: keras.Model, options: Options) -> GraphRunner | SubclassedRunner:
    with tracing.outside_traces():
        return GraphRunner(stock, options) if has_graph(stock) else SubclassedRunner(stock, options)


def _with_signature(method: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Keras and its exporters read the names of a model's arguments."""
    return functools.wraps(method, assigned=("__name__", "__doc__"), updated=())(function)


@functools.lru_cache(1024)
def _converted_class(kind: Any) -> type:
    @tracing.as_written
    def call(self: Converted, *args: Any, **kwargs: Any) -> Any:
        return self._runner()(*args, **kwargs)

    def save_to_preset(self: Converted, *args: Any, **kwargs: Any) -> Any:
        return stock_of(self).save_to_preset(*args, **kwargs)

    members = {"__module__": __name__, "__doc__": kind.__doc__, "_stock_class": kind}
    members["call"] = _with_signature(class_behind(kind).call, call)
    if hasattr(kind, "save_to_preset"):  # keras-hub's presets keep the stock format
        members["save_to_preset"] = save_to_preset
    result = types.new_class(kind.__name__, (Converted, kind), {}, lambda x: x.update(members))
    _register(result)  # each is saved under the one name, which stays that of the base
    _register(Converted)
    return result


def convert(model: keras.Model, options: Options) -> keras.Model:
    """Converts `model` itself, and gives it. If that raises, the model is as it was."""
    kind: Any = getattr(type(model), "_stock_class", type(model))
    # A method on the instance would hide ours, so it moves to a class behind ours.
    own = {
        name: x
        for name, x in vars(model).items()
        if callable(x) and (name == "call" or callable(getattr(Converted, name, None)))
    }
    if own:
        kind = subclass(kind, **{name: staticmethod(x) for name, x in own.items()})
    runner = _runner_for(stock_of(model, kind), options)
    for name in own:
        del vars(model)[name]
    object.__setattr__(model, "__class__", _converted_class(kind))
    vars(model).update(_unpad_options=options, _unpad_runner=runner)
    model.train_function = model.test_function = model.predict_function = None
    return model
