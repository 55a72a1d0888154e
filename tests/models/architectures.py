"""Stock models as users write them. Each takes tokens, or three floats a step."""

import keras
import numpy as np
from keras import layers as kl
from keras import ops as ko

from keras_seqops import layers, ops

ON_TOKENS, ON_FLOATS = {}, {}
registered = keras.saving.register_keras_serializable(package="tests")


def on_tokens(body):
    def build(width=None):
        x = keras.Input((width,), dtype="int32", name="x")
        return keras.Model(x, body(x))

    ON_TOKENS[body.__name__] = build
    return body


def on_floats(body):
    def build(width=None):
        x = keras.Input((width, 3), name="x")
        return keras.Model(x, body(x))

    ON_FLOATS[body.__name__] = build
    return body


@registered
def log_magnitude(x):
    return ko.log(ko.abs(x))


@registered
def centred(x):
    return x - ko.mean(x, axis=1, keepdims=True)


def embed(x):
    return kl.Embedding(20, 4, mask_zero=True)(x)


@registered
class Block(kl.Layer):
    def __init__(self, causal=False, **kwargs):
        super().__init__(**kwargs)
        self.causal = causal
        self.attention = kl.MultiHeadAttention(2, 3, dropout=0.1)
        self.mlp = keras.Sequential([kl.Dense(6, "gelu"), kl.Dense(4)])
        self.norms = [kl.LayerNormalization(), kl.LayerNormalization()]
        self.dropout = kl.Dropout(0.1)

    def build(self, shape):
        self.attention.build(shape, shape)
        for layer in self.mlp, *self.norms:
            layer.build(shape)
        self.gain = self.add_weight(shape=(4,), initializer="ones")

    def call(self, x, mask=None, training=False):
        seen = None if mask is None else ko.cast(mask[:, None, :], "int32")
        attended = self.attention(x, x, attention_mask=seen, use_causal_mask=self.causal)
        x = self.norms[0](x + self.dropout(attended, training=training) * self.gain)
        return self.norms[1](x + self.mlp(x))


@registered
class Positions(kl.Layer):
    """As in Keras's own examples."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = kl.Embedding(20, 4, mask_zero=True), kl.Embedding(30, 4)

    def build(self, shape):
        self.tokens.build()
        self.positions.build()

    def call(self, x):
        return self.tokens(x) + self.positions(ko.arange(ko.shape(x)[-1]))

    def compute_output_shape(self, shape):
        return (*shape, 4)

    def compute_mask(self, x, mask=None):
        return ko.not_equal(x, 0)


@registered
class Table(kl.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(30, shape[-1]), initializer="zeros")

    def call(self, x):
        return self.table[: ko.shape(x)[1]]

    def compute_output_shape(self, shape):
        return shape[1:]


@registered
class AddedTable(Table):
    def call(self, x):
        return x + ko.take(self.table, ko.arange(ko.shape(x)[1]), axis=0)

    def compute_output_shape(self, shape):
        return shape


@registered
class Scaled(kl.Layer):
    """Computes with its weight before it meets the data."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="zeros")

    def call(self, x):
        return x / ko.sqrt(ko.mean(x * x, -1, keepdims=True)) * (1 + self.scale)


@on_tokens
def stacked_lstms(x):
    return kl.Dense(2)(kl.LSTM(3)(kl.LSTM(4, return_sequences=True)(embed(x))))


@on_tokens
def tagger(x):
    y = kl.Bidirectional(kl.GRU(3, return_sequences=True))(embed(x))
    return kl.TimeDistributed(kl.Dense(5, "softmax"))(y)


@on_tokens
def text_cnn(x):
    y = kl.SpatialDropout1D(0.2)(embed(x))
    pooled = [kl.GlobalMaxPooling1D()(kl.Conv1D(3, k, activation="tanh")(y)) for k in (2, 3)]
    return kl.Dense(2)(kl.Concatenate()(pooled))


@on_tokens
def transformer(x):
    y = Block()(Block()(Positions()(x)))
    return y, y[:, 0], kl.GlobalAveragePooling1D()(y)


@on_tokens
def language_model(x):
    y = embed(x)
    y = Block(causal=True)(y + Table()(y))
    y = y + kl.GroupQueryAttention(2, 4, 2)(y, y, use_causal_mask=True)
    return kl.Dense(20)(Scaled()(y)), y[:, -1]


@on_tokens
def added_positions(x):
    y = AddedTable()(embed(x))
    return y, AddedTable()(kl.UpSampling1D(2)(y))


@on_tokens
def explicit_attention_mask(x):
    y, real = embed(x), ko.not_equal(x, 0)
    by_key = kl.MultiHeadAttention(2, 2)(y, y, attention_mask=real[:, None])
    both = ko.logical_and(real[:, :, None], real[:, None, :])
    return by_key + kl.MultiHeadAttention(1, 2)(y, y, attention_mask=both)


@on_tokens
def attention_that_skips_some_keys(x):
    y = embed(x)
    seen = ko.logical_or(x > 9, ko.equal(ops.position_ids(mask=ko.not_equal(x, 0)), 0))[:, None]
    attention = kl.MultiHeadAttention(2, 2)
    causal = attention(y + 0, y + 0, attention_mask=seen, use_causal_mask=True)
    return attention(y, y, attention_mask=seen), causal


@on_tokens
def attention_scores(x):
    y = embed(x)
    return kl.MultiHeadAttention(2, 2)(y, y, return_attention_scores=True)


@on_tokens
def attention_pooling(x):
    y = kl.GRU(4, return_sequences=True)(embed(x))
    weights = ko.softmax(kl.Dense(1)(y), axis=1)
    flat = kl.Activation("softmax")(ko.squeeze(kl.Dense(1)(y), -1))
    return ko.sum(weights * y, axis=1), kl.Dot(1)([flat, y])


@on_tokens
def class_token(x):
    y = embed(x)
    first = ko.mean(y, axis=1, keepdims=True)
    joined = kl.Concatenate(axis=1)([first, y])
    return kl.MultiHeadAttention(1, 2)(joined, joined)[:, 0], kl.MultiHeadAttention(1, 2)(first, y)


@on_floats
def fcn(x):
    for width in 4, 3:
        x = kl.ReLU()(kl.BatchNormalization()(kl.Conv1D(4, width, padding="same")(x)))
    return kl.Dense(2, "softmax")(kl.GlobalAveragePooling1D()(x))


@on_floats
def wavenet(x):
    x = kl.Conv1D(4, 1)(x)
    for rate in 1, 2:
        a, b = ko.split(kl.Conv1D(8, 2, padding="causal", dilation_rate=rate)(x), 2, axis=-1)
        x = kl.Add()([x, kl.Multiply()([ko.tanh(a), ko.sigmoid(b)])])
    return x, x[:, -1, :]


@on_floats
def speech(x):
    y = kl.Reshape((-1, 3, 1))(x)
    y = kl.BatchNormalization()(kl.Conv2D(2, (3, 2), strides=(2, 1), padding="same")(y))
    y = kl.MaxPooling2D((2, 2), strides=(1, 2), padding="same")(y)
    return kl.Bidirectional(kl.LSTM(2, return_sequences=True), "sum")(kl.Reshape((-1, 4))(y))


@on_floats
def squeeze_and_excite(x):
    y = kl.GroupNormalization(2)(kl.SeparableConv1D(4, 3, padding="same")(x))
    gate = kl.Dense(4, "sigmoid")(kl.GlobalAveragePooling1D()(y))
    return kl.Multiply()([y, gate]) - ko.max(y, axis=1, keepdims=True), ko.std(y, axis=1)


@on_floats
def autoencoder(x):
    y = kl.MaxPooling1D(2, padding="same")(kl.ZeroPadding1D((1, 2))(x))
    y = kl.Conv1DTranspose(2, 3, strides=2)(y)
    return kl.Cropping1D((1, 1))(kl.UpSampling1D(2)(y))


@on_floats
def nested_and_shared(x):
    inner = keras.Sequential([keras.Input((None, 3)), kl.Conv1D(3, 2, padding="same"), kl.ELU()])
    given = keras.Input((None, 3))
    outer = keras.Model(given, [inner(inner(given)) + given, ko.min(given, axis=1)])
    y, low = outer(x)
    return outer(y)[0] * low[:, None]


@on_floats
def encoder_and_decoder(x):
    memory, *state = kl.LSTM(3, return_sequences=True, return_state=True, go_backwards=True)(x)
    y = kl.LSTM(3, return_sequences=True)(kl.Conv1D(3, 2, strides=2, padding="same")(x), state)
    return kl.Attention()([y, memory]) + kl.AdditiveAttention()([y, memory]), state[1]


@on_floats
def channels_first(x):
    y = kl.Permute((2, 1))(kl.Lambda(log_magnitude)(x))
    y = kl.MaxPooling1D(2, data_format="channels_first")(y)
    return kl.GlobalAveragePooling1D(data_format="channels_first")(y * np.float32([[1], [2], [3]]))


@on_floats
def made_safe_by_hand(x):
    y = layers.PerSequence(kl.Conv1D(2, 2))(layers.SequenceReverse()(x))
    rows = layers.Pack()(y)
    back, _ = layers.Unpack()(ops.Packed(kl.Dense(2)(rows.values), rows.offsets))
    return layers.SequencePool("max")(back), ops.sequence_last(layers.SequenceTruncate(2)(y))
