"""The entry point."""

from typing import Any

import keras
import numpy as np

from keras_seqops._core import arguments
from keras_seqops._generate import texts
from keras_seqops._generate.decoder import decoder_for
from keras_seqops._generate.prompts import read_prompts
from keras_seqops._generate.rows import Rows
from keras_seqops._generate.sampling import Sampler
from keras_seqops._models.graph.calls import stock_of
from keras_seqops._text import is_text


def generate(
    model: keras.Model,
    prompts: Any,
    *,
    max_new_tokens: int,
    stop: Any = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    from_logits: bool = True,
    feed: str | int | None = None,
    batch_size: int = 32,
    verbose: Any = "auto",
) -> list[Any]:
    """Continues each prompt as the model would continue it alone. It needs no code for a cache.

    Args:
        model: Any causal model, converted or not, from token ids to scores for the next token. An
            input whose name ends in "mask" is filled in.
        prompts: Sequences of ids, in any form that `predict` takes. With a preprocessor they may
            be strings. For a model with several inputs, a dict or tuple like those.
        max_new_tokens: The most tokens that a prompt gets.
        stop: An id, or several, at which a text ends. With a preprocessor it is the tokenizer's end
            token by default, and `[]` turns that off.
        temperature: Divides the logits before a token is drawn. 0 takes the best token.
        top_k: Draws only from this many of the best tokens.
        top_p: Then only from the fewest of the best whose probabilities add up to this.
        seed: Repeats the draws. Those of a prompt depend on its place, and not on `batch_size`.
        from_logits: False if the model gives probabilities.
        feed: The name or place of the input that gets the new tokens, if there are several. The
            others, such as a source text, are encoded once.
        batch_size: The most prompts that run at once. A row that ends takes the next prompt.
        verbose: 0 for no progress bar.

    Returns:
        A list with the new tokens of each prompt, without the stop token: an array of ids, or a
        string for a string.

    Example:

    >>> import keras, keras_seqops, numpy as np
    >>> counts = keras.layers.Embedding(5, 5, weights=[np.roll(np.eye(5), 1, axis=1)])
    >>> model = keras.Sequential([keras.Input((None,), dtype="int32"), counts])
    >>> keras_seqops.generate(model, [[0], [1, 2]], max_new_tokens=3, stop=4, verbose=0)
    [array([1, 2, 3], dtype=int32), array([3], dtype=int32)]
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`generate` takes a Keras model; received {type(model).__name__}.")
    for name, count, least in ("max_new_tokens", max_new_tokens, 0), ("batch_size", batch_size, 1):
        if arguments.read_int(name, count) < least:
            raise ValueError(f"`{name}` must be at least {least}; received {count}.")
    sampler = Sampler.checked(temperature, top_k, top_p, seed, from_logits)
    stops = _read_stop(texts.end_tokens(model) if stop is None else stop)
    if isinstance(prompts, (str, bytes)):
        raise TypeError("`prompts` must be a list of strings; received one string.")
    if not isinstance(prompts, (dict, tuple)) and hasattr(prompts, "__next__"):
        prompts = list(prompts)
    if isinstance(prompts, list) and not prompts:
        return []
    has_texts = is_text(prompts)
    given = read_prompts(model, texts.tokenized(model, prompts) if has_texts else prompts, feed)
    longest = max(map(len, given.tokens)) + int(max_new_tokens) - 1  # the last token is not fed
    decoder = decoder_for(stock_of(model), given, longest)
    decoder.check(given, longest, stops)
    bar = keras.utils.Progbar(
        len(given.tokens), verbose=1 if verbose == "auto" else int(verbose), unit_name="prompt"
    )
    results: list[Any] = [None] * len(given.tokens)
    rows = Rows(decoder, given, sampler, stops, int(max_new_tokens), int(batch_size))
    for done, (number, tokens) in enumerate(rows.run(), 1):
        results[number] = np.array(tokens, "int32")
        bar.update(done)
    return texts.continuations(model, given.tokens, results) if has_texts else results


def _read_stop(stop: Any) -> frozenset[int]:
    ids = np.asarray(list(stop) if isinstance(stop, (set, frozenset)) else stop)
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0):
        raise ValueError(f"`stop` must be the id of a token, or several; received {stop!r}.")
    return frozenset(ids.ravel().tolist())
