"""How a converted model trains, evaluates and predicts."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_seqops._models.training import scoring
from keras_seqops._models.training.class_weights import WithClassWeights
from keras_seqops._models.training.feed import Feed
from keras_seqops._models.training.sized import Sized
from keras_seqops.data import Batches


class Loops:
    """Stands before a model's class. That has a `_runner`, which matches batches with inputs."""

    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        return scoring.compute_loss(self, _stock(self).compute_loss, *args, **kwargs)

    def compute_metrics(self: Any, *args: Any, **kwargs: Any) -> Any:
        return scoring.compute_metrics(self, _stock(self).compute_metrics, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> Sized:
        return _sized(self, "train", force)

    def make_test_function(self, force: bool = False) -> Sized:
        return _sized(self, "test", force)

    def make_predict_function(self, force: bool = False) -> Sized:
        return _sized(self, "predict", force)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return _with_class_weights(self, _Arguments(self, "fit", args, kwargs).fed())

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return _with_class_weights(self, _Arguments(self, "train_on_batch", args, kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return _Arguments(self, "evaluate", args, kwargs).fed().run()

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _Arguments(self, "predict", args, kwargs)
        if not isinstance(batches := arguments["x"], Batches):
            return arguments.run()
        arguments["x"], order = Feed(self, batches, is_predicting=True), batches._epoch.order
        results = arguments.run()
        batches._predicted = np.sort(order[: len(keras.tree.flatten(results)[0])])
        if (np.diff(order) > 0).all():
            return results
        return keras.tree.map_structure(lambda y: y[np.argsort(order[: len(y)])], results)


def _stock(model: keras.Model) -> Any:
    return super(Loops, model)


@dataclasses.dataclass
class _Arguments:
    """Of a call of the stock method `name`, by their names, wherever they were given."""

    model: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self._method: Callable[..., Any] = getattr(_stock(self.model), self.name)
        own = inspect.signature(self._method).parameters
        if any(x.kind is x.VAR_POSITIONAL for x in own.values()):  # it passes them on
            own = inspect.signature(getattr(keras.Model, self.name).__get__(self.model)).parameters
        self._places = dict(zip(own, range(len(self.args)), strict=False))

    def __getitem__(self, name: str) -> Any:
        return self.args[self._places[name]] if name in self._places else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if (place := self._places.get(name)) is None:
            self.kwargs[name] = value
        else:
            self.args = (*self.args[:place], value, *self.args[place + 1 :])

    def fed(self) -> "_Arguments":
        for name in "x", "validation_data":
            given = self[name]
            given = given[0] if isinstance(given, (tuple, list)) and len(given) == 1 else given
            if isinstance(given, Batches):
                self[name] = Feed(self.model, given)
        return self

    def run(self) -> Any:
        return self._method(*self.args, **self.kwargs)


def _sized(model: keras.Model, kind: str, force: bool) -> Sized:
    name = f"{kind}_function"
    if force or not isinstance(getattr(model, name), Sized):
        setattr(model, name, Sized(model, kind, lambda x: getattr(_stock(x), f"make_{name}")()))
    return getattr(model, name)


def _with_class_weights(model: keras.Model, arguments: _Arguments) -> Any:
    given = arguments["class_weight"]
    if not (isinstance(given, Mapping) and model.compiled):
        return arguments.run()
    arguments["class_weight"], usual = None, model.make_train_function()
    model.train_function = usual.with_step(WithClassWeights.of(given, model))
    try:
        return arguments.run()
    finally:
        model.train_function = usual
