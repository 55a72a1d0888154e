"""Variable-length sequence ops and layers for Keras 3."""

import sys as _sys

# `python -m keras_seqops` has to work before a Keras backend is chosen, so it skips the import.
if _sys.argv[:1] != ["-m"] or _sys.orig_argv[-len(_sys.argv)] != __name__:
    from keras_seqops import data, kernels, layers, ops
    from keras_seqops._audit.audit import audit
    from keras_seqops._generate.generate import generate
    from keras_seqops._models.stream import stream
    from keras_seqops._models.unpad import unpad
    from keras_seqops._predict.predict import predict

__version__ = "0.1.0"
__all__ = ["audit", "data", "generate", "kernels", "layers", "ops", "predict", "stream", "unpad"]
