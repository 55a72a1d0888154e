"""Importing a module enters its rules in the table."""

from keras_seqops._models.rules import (  # noqa: F401
    arithmetic,
    attention,
    axes,
    normalization,
    over_time,
    own,
    products,
    recurrent,
    spectrograms,
    stepwise,
    windows,
)
