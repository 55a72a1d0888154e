"""From sequences as users have them to batches, and back. NumPy in, NumPy out.

*Sequences* is a list or generator of arrays or of lists, a pandas Series or `groupby`, an Arrow
list column, a `tf.RaggedTensor` or a torch nested tensor.
"""

from keras_seqops.data._batches import Batches
from keras_seqops.data._convert import pack, pad, to_list

__all__ = ["Batches", "pack", "pad", "to_list"]
