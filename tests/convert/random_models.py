"""Seeded Keras models around each kind of layer, with odd sizes and random options."""

import random

import numpy as np

STEPS = {}  # by name: the kinds of input that it takes, and a function from (maker, x) to x
RANKS = {"vector": 2, "sequence": 3, "masked": 3, "image": 4, "volume": 5}
ANY, SPATIAL, STEPWISE = " ".join(RANKS), "sequence image volume", "sequence masked"
ACTIVATIONS = (
    "celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign tanh tanh_shrink"
)


def step(kinds):
    def enter(function):
        STEPS[function.__name__] = kinds.split(), function
        return function

    return enter


class Maker:
    def __init__(self, keras, seed):
        self.keras, self.layers, self.random = keras, keras.layers, random.Random(seed)
        self.is_random = False  # whether training draws random numbers
        self.sizes_vary = False

    def pick(self, *choices):
        return self.random.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def sizes(self, count, *choices):
        return tuple(self.pick(*choices) for _ in range(count))

    def named(self, name, x):
        return getattr(self.layers, name.replace("#", str(len(x.shape) - 2)))

    def order(self):
        return self.pick("channels_last", "channels_last", "channels_first")

    def rate(self):
        rate = self.pick(0.0, 0.0, 0.0, 0.3)
        self.is_random |= bool(rate)
        return rate

    def learning(self, *weights):
        """Regularizers, constraints and freezing."""
        regularizers, constraints = self.keras.regularizers, self.keras.constraints
        options = {"trainable": self.random.random() > 0.15}
        for weight in weights:
            if self.random.random() < 0.25:
                choices = regularizers.L1(0.01), regularizers.L2(0.02), regularizers.L1L2(0.01, 0.03)
                options[f"{weight}_regularizer"] = self.pick(*choices)
            if self.random.random() < 0.15:
                choices = [constraints.MaxNorm(0.5), constraints.NonNeg(), constraints.UnitNorm(-1)]
                options[f"{weight}_constraint"] = self.pick(*choices, constraints.MinMaxNorm(0.4, 0.6, 0.7))
        return options

    def window(self, x):
        rank, is_strided = len(x.shape) - 2, self.flag()
        return {
            "kernel_size": self.sizes(rank, 1, 2, 3, 4),
            "strides": self.sizes(rank, 1, 2, 3) if is_strided else 1,
            "dilation_rate": 1 if is_strided else self.sizes(rank, 1, 2),
            "padding": self.pick("same", "same", "valid"),
            "use_bias": self.flag(),
            "activation": self.pick(None, "relu", "tanh"),
            "data_format": self.order(),
        }

    def cell_options(self, kind):
        options = {"use_bias": self.pick(True, True, False), "dropout": self.rate()}
        options |= {"recurrent_dropout": self.rate(), "activation": self.pick("tanh", "tanh", "relu", "elu")}
        if kind != "SimpleRNN":
            options["recurrent_activation"] = self.pick("sigmoid", "sigmoid", "hard_sigmoid")
        if kind == "GRU":
            options["reset_after"] = self.flag()
        return ({} if self.flag() else options) | self.learning("kernel", "recurrent")

    def recurrent(self, **options):
        kind = self.pick("LSTM", "GRU", "SimpleRNN")
        return getattr(self.layers, kind)(3, **self.cell_options(kind), **options)

    def twin(self, x):
        return self.layers.Dense(x.shape[-1], activation="tanh")(x)


@step(ANY)
def dense(m, x):
    activation = m.pick(None, "relu", "sigmoid", m.layers.LeakyReLU(0.1))
    activity = m.pick(None, None, m.keras.regularizers.L2(0.01))
    options = {"use_bias": m.flag(), "activity_regularizer": activity, **m.learning("kernel", "bias")}
    return m.layers.Dense(m.pick(1, 3, 5), activation, **options)(x)


@step("vector")
def orthogonal(m, x):
    regularizer = m.keras.regularizers.OrthogonalRegularizer(0.1, m.pick("rows", "columns"))
    return m.layers.Dense(3, kernel_regularizer=regularizer)(m.layers.Dense(4)(x))


@step("sequence")
def einsum_dense(m, x):
    choices = [("abc,cde->abde", (None, 2, 3), m.pick("de", "d", None)), ("...x,xy->...y", 3, "y")]
    equation, shape, bias = m.pick(*choices)
    return m.layers.EinsumDense(equation, shape, m.pick(None, "relu"), bias)(x)


@step(ANY)
def activation(m, x):
    return m.layers.Activation(
        m.pick(*(one for one in ACTIVATIONS.split() if hasattr(m.keras.activations, one)))
    )(x)


@step(ANY)
def activation_layer(m, x):
    relu = m.layers.ReLU(m.pick(None, 6.0, 0.8), m.pick(0.0, 0.2), m.pick(0.0, 0.3))
    others = m.layers.LeakyReLU(m.pick(0.3, 0.05)), m.layers.ELU(m.pick(1.0, 0.5)), m.layers.Identity()
    return m.pick(relu, relu, *others, m.layers.ActivityRegularization(0.01, 0.02))(x)


@step("vector sequence image")
def softmax(m, x):
    return m.layers.Softmax(m.pick(-1, 1, (1, -1) if len(x.shape) > 2 else -1))(m.twin(x) * 1.0)


@step(ANY)
def prelu(m, x):
    shared = m.pick(None, [1], list(range(1, len(x.shape) - 1)) or None)
    return m.layers.PReLU(shared_axes=shared, **m.learning("alpha"))(x)


@step(SPATIAL)
def convolution(m, x):
    options = m.window(x)
    channels = x.shape[1 if options["data_format"] == "channels_first" else -1]
    if len(x.shape) == 3 and m.flag():
        options |= {"padding": "causal", "data_format": "channels_last"}
    elif m.flag() and channels:
        return m.named("Conv#D", x)(2 * channels, groups=channels, **options)(x)
    return m.named("Conv#D", x)(m.pick(1, 4), **options, **m.learning("kernel", "bias"))(x)


@step(SPATIAL)
def transposed(m, x):
    options = m.window(x)
    if options["strides"] != 1 and m.flag():
        options["output_padding"] = tuple(m.random.randrange(stride) for stride in options["strides"])
    return m.named("Conv#DTranspose", x)(3, **options, **m.learning("kernel"))(x)


@step("sequence image")
def depthwise(m, x):
    options = m.window(x) | {"depth_multiplier": m.pick(1, 2)} | m.learning("depthwise", "bias")
    options["strides"] = options["strides"] if options["strides"] == 1 else options["strides"][0]
    if m.flag():
        return m.named("DepthwiseConv#D", x)(**options)(x)
    return m.named("SeparableConv#D", x)(3, **options | m.learning("pointwise"))(x)


@step(SPATIAL)
def pooling(m, x):
    rank, kind = len(x.shape) - 2, m.named(m.pick("MaxPooling#D", "AveragePooling#D"), x)
    strides = m.pick(None, m.sizes(rank, 1, 2, 3))
    return kind(m.sizes(rank, 1, 2, 3, 4), strides, m.pick("same", "same", "valid"), m.order())(x)


@step(f"{SPATIAL} masked")
def global_pooling(m, x):
    kind = m.named(m.pick("GlobalMaxPooling#D", "GlobalAveragePooling#D", "GlobalAveragePooling#D"), x)
    return kind(data_format="channels_last" if len(x.shape) == 3 else m.order(), keepdims=m.flag())(x)


@step(SPATIAL)
def adaptive_pooling(m, x):
    return m.named(m.pick("AdaptiveMaxPooling#D", "AdaptiveAveragePooling#D"), x)(m.pick(1, 2, 3))(x)


@step(SPATIAL)
def margins(m, x):
    amounts = tuple(m.sizes(2, 0, 1, 2) for _ in x.shape[2:])
    options = {"data_format": m.order()} if amounts[1:] else {}
    kind = m.named(m.pick("ZeroPadding#D", "Cropping#D"), x)
    return kind(amounts if amounts[1:] else amounts[0], **options)(x)


@step(SPATIAL)
def upsampling(m, x):
    rank = len(x.shape) - 2
    options = {"interpolation": m.pick("nearest", "bilinear"), "data_format": m.order()} if rank == 2 else {}
    return m.named("UpSampling#D", x)(m.sizes(rank, 1, 2, 3) if rank > 1 else 3, **options)(x)


@step(ANY)
def batch_norm(m, x):
    options = {"momentum": m.pick(0.99, 0.6), "epsilon": m.pick(1e-3, 0.1), **m.learning("gamma", "beta")}
    axis = -1 if len(x.shape) == 3 else m.pick(-1, -1, 1, len(x.shape) // 2)
    return m.layers.BatchNormalization(axis, center=m.flag(), scale=m.flag(), **options)(x)


@step(ANY)
def layer_norm(m, x):
    axis = m.pick(-1, 1, list(range(1, len(x.shape))))
    return m.layers.LayerNormalization(axis, 0.05, m.flag(), m.flag(), **m.learning("gamma"))(x)


@step(ANY)
def other_norm(m, x):
    x, kind = m.layers.Dense(6)(x), m.pick("group", "group", "unit", "rms")
    if kind == "group":
        return m.layers.GroupNormalization(m.pick(1, 2, 3), -1, 0.05, m.flag(), m.flag())(x)
    return (m.layers.UnitNormalization if kind == "unit" else m.layers.RMSNormalization)(axis=-1)(x)


@step(ANY)
def noise(m, x):
    m.is_random, layers = True, m.layers
    shared = layers.Dropout(0.2, noise_shape=(None, *[1] * (len(x.shape) - 1)))
    spatial = m.named("SpatialDropout#D", x)(0.2) if len(x.shape) > 2 else shared
    gaussian = layers.GaussianNoise(0.2), layers.GaussianDropout(0.2)
    return m.pick(layers.Dropout(0.2), layers.AlphaDropout(0.2), shared, spatial, *gaussian)(x)


@step(ANY)
def merge(m, x):
    kind = m.pick("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
    other = m.pick(m.twin(x), m.twin(x) * 0.5, m.layers.Masking(0.0)(m.layers.ReLU()(m.twin(x))))
    if len(x.shape) > 3 and kind in ("Add", "Multiply"):
        other = m.named("GlobalMaxPooling#D", x)(keepdims=m.flag())(x)
    elif len(x.shape) != 3:
        other = m.twin(x)
    inputs = [x, other] + [m.twin(x)] * (kind != "Subtract" and m.flag())
    return getattr(m.layers, kind)()(inputs)


@step(ANY)
def concatenate(m, x):
    return m.layers.Concatenate(m.pick(-1, 1))([x, m.pick(m.twin(x), m.twin(x) * 0.5)])


@step("vector sequence")
def dot(m, x):
    return m.layers.Dot(m.pick(-1, 1, (1, 1)), normalize=m.flag())([x, m.twin(x)])


@step(ANY)
def reshaping(m, x):
    order = m.random.sample(range(1, len(x.shape)), len(x.shape) - 1)
    reshape = m.layers.Reshape(m.pick((-1, x.shape[-1]), (1, 1, -1), (x.shape[-1], -1, 1)))
    repeat = m.layers.RepeatVector(3) if len(x.shape) == 2 else reshape
    return m.pick(m.layers.Flatten(m.order()), m.layers.Permute(order), reshape, repeat)(x)


@step(STEPWISE)
def recurrent(m, x):
    return m.recurrent(return_sequences=m.flag(), go_backwards=m.flag())(x)


@step(STEPWISE)
def states(m, x):
    first = m.recurrent(return_sequences=m.flag(), return_state=True)
    _, *carried = first(x)
    mask = {"mask": x[..., 0] > 0} if m.random.random() < 0.3 else {}
    second = type(first)(3, return_sequences=True, return_state=True, go_backwards=m.flag())
    steps, *last = second(x, initial_state=carried, **mask)
    return m.layers.Concatenate()([m.layers.GlobalMaxPooling1D()(steps), *last])


@step(STEPWISE)
def cells(m, x):
    kinds = m.sizes(m.pick(1, 2), "LSTM", "GRU", "SimpleRNN")
    made = [getattr(m.layers, f"{kind}Cell")(m.pick(2, 3), **m.cell_options(kind)) for kind in kinds]
    return m.layers.RNN(made if made[1:] else made[0], return_sequences=m.flag())(x)


@step(STEPWISE)
def bidirectional(m, x):
    options = {"return_sequences": m.flag(), "return_state": m.pick(False, False, True)}
    back = m.pick(None, None, m.recurrent(go_backwards=True, **options))
    mode = m.pick("concat", "concat", "sum", "mul", "ave", None)
    result = m.layers.Bidirectional(m.recurrent(**options), mode, backward_layer=back)(x)
    if not isinstance(result, (tuple, list)):
        return result
    return m.layers.Concatenate()([m.layers.GlobalMaxPooling1D()(y) if y.shape[2:] else y for y in result])


@step("image volume")
def convolutional_lstm(m, x):
    rank = len(x.shape) - 3
    options = {"strides": m.pick(1, 2), "padding": m.pick("same", "valid"), "return_sequences": m.flag()}
    options |= {"go_backwards": m.flag(), "use_bias": m.flag(), **m.learning("kernel", "recurrent")}
    options["data_format"] = m.order()
    layer = getattr(m.layers, f"ConvLSTM{rank}D")(2, m.sizes(rank, 1, 2, 3), **options)
    layer.trainable = options["trainable"]  # the argument does not reach its cell
    return layer(x)


@step("sequence masked image volume")
def time_distributed(m, x):
    inner = [m.layers.Dense(3, "relu"), m.layers.Flatten()]
    if len(x.shape) > 3:
        convolve = getattr(m.layers, f"Conv{len(x.shape) - 3}D")(2, 2, strides=2, padding="same")
        inner = [convolve, m.keras.Sequential([m.keras.Input(x.shape[2:]), convolve, *inner])]
    return m.layers.TimeDistributed(m.pick(*inner))(x)


@step("sequence masked image")
def multi_head_attention(m, x):
    options = {"value_dim": m.pick(None, 2), "use_bias": m.flag(), "output_shape": m.pick(None, 5)}
    layer = m.layers.MultiHeadAttention(2, 3, dropout=m.rate(), **options, **m.learning("kernel", "bias"))
    value, key = m.pick(x, m.layers.Dense(4)(x)), m.pick(None, m.layers.Dense(2)(x))
    if len(x.shape) > 3:
        return m.pick(layer, m.layers.MultiHeadAttention(1, 2, output_shape=(2, 3)))(x, value, key)
    if m.flag():
        y = layer(x, value, key, use_causal_mask=m.flag())
        # The backends disagree about the gradient at a masked query, so Multiply makes it zero.
        return m.layers.Multiply()([y, y])
    allowed = m.layers.Dot(-1)([x, x]) > -0.2
    return layer(x, value, key, attention_mask=allowed, return_attention_scores=True)[m.pick(0, 1)]


@step("sequence")
def grouped_attention(m, x):
    return m.layers.GroupQueryAttention(3, 4, m.pick(1, 2), use_bias=m.flag())(x, x, use_causal_mask=m.flag())


@step(STEPWISE)
def attention(m, x):
    luong = m.layers.Attention(use_scale=m.flag(), score_mode=m.pick("dot", "concat"), dropout=m.rate())
    layer = m.pick(luong, luong, m.layers.AdditiveAttention(use_scale=m.flag()))
    inputs = m.pick([x, m.twin(x)], [x, m.layers.Dense(2)(x), m.twin(x)])
    return layer(inputs, use_causal_mask=m.flag(), return_attention_scores=True)[m.pick(0, 0, 1)]


@step(ANY)
def scaling(m, x):
    values = [m.random.uniform(0.5, 2) for _ in range(x.shape[-1])]
    if m.flag():
        return m.layers.Rescaling(m.pick(1 / 255, 1 / 127.5, 0.3, values), m.pick(0.0, -1.0))(x)
    given = m.pick({}, {"mean": values, "variance": values[::-1]}, {"axis": None})
    return m.layers.Normalization(invert=m.flag(), **given)(x)


@step("image")
def resizing(m, x):
    size = m.sizes(2, 3, 4, 9, 13)
    options = {"interpolation": m.pick("bilinear", "nearest"), "crop_to_aspect_ratio": m.flag()}
    return m.pick(m.layers.Resizing(*size, **options), m.layers.CenterCrop(*size))(x)


@step("image")
def augmentation(m, x):
    m.is_random, layers = True, m.layers
    moves = layers.RandomRotation(0.1), layers.RandomZoom(0.2), layers.RandomTranslation(0.1, (0, 0.2))
    return m.pick(layers.RandomFlip(), layers.RandomContrast(0.2), layers.RandomBrightness(0.1), *moves)(x)


@step(ANY)
def inner_model(m, x):
    layers = [m.layers.Dense(4, **m.learning("kernel")), m.layers.BatchNormalization(**m.learning())]
    layers += [m.layers.Dense(x.shape[-1], activity_regularizer=m.keras.regularizers.L1(0.01))]
    start = m.keras.Input(x.shape[1:])
    if m.flag():
        inner = m.keras.Sequential([start, *layers])
    else:
        inner = m.keras.Model(start, m.layers.Add()([start, layers[2](layers[1](layers[0](start)))]))
    if m.random.random() < 0.2:
        inner.trainable = False
    return inner(inner(x)) if m.flag() else inner(x)


@step("sequence image")
def shared(m, x):
    layer = m.named("Conv#D", x)(x.shape[-1], 3, strides=2, padding="same", **m.learning("kernel"))
    return layer(layer(x))


@step("sequence image")
def operation(m, x):
    ops, y, channels = m.keras.ops, m.twin(x), np.linspace(0.5, 2, x.shape[-1], dtype="float32")
    choices = [
        lambda: (2 - x * y) / (ops.abs(y) + 1) + x**2 * channels - ops.stop_gradient(y),
        lambda: ops.maximum(x, y) + ops.minimum(0.3, x) + ops.clip(y, -0.2, 0.4) + ops.where(x > 0, y, -x),
        lambda: m.pick(ops.mean, ops.sum, ops.max, ops.min, ops.var)(x, m.pick(1, -1), keepdims=m.flag()),
        lambda: m.pick(ops.exp, ops.sin, ops.square, ops.relu, ops.gelu, ops.softmax, ops.log_softmax)(y),
        lambda: m.pick(x[:, 1:], x[:, -1], x[..., ::2], x[:, None, :2]),
        lambda: ops.concatenate([x, y], m.pick(1, -1)),
        lambda: ops.stack([x, y], m.pick(1, -1)),
        lambda: ops.split(ops.concatenate([x, y], -1), m.pick(2, [1]), -1)[1],
        lambda: ops.squeeze(ops.expand_dims(x, 2) * 2, 2),
        lambda: ops.transpose(x, (0, *range(len(x.shape) - 1, 0, -1))),
        lambda: ops.reshape(x, (-1, x.shape[-1], int(np.prod(x.shape[1:-1])))),
        lambda: ops.pad(x, [(0, 0), (1, 2), *[(0, 0)] * (len(x.shape) - 2)], m.pick("constant", "reflect")),
        lambda: ops.einsum("...ab,...cb->...ac", x, y),
        lambda: ops.matmul(x, np.outer(channels, [1, -1]).astype("float32")),
        lambda: ops.repeat(ops.tile(x, [1, 2, *[1] * (len(x.shape) - 2)]), 2, -1),
        lambda: ops.normalize(x + 0.1, -1) * ops.cast(x > 0.1, "float32"),
    ]
    return m.pick(*choices)()


def _start(m, kind):
    """An input, the first tensor of features, and eight rows."""
    random = np.random.default_rng(m.random.randrange(1000))
    shape = (*m.sizes(RANKS[kind] - 2, 5, 6, 7, 9), m.pick(2, 3, 5))
    rows = random.normal(size=(8, *shape)).astype("float32")
    if kind != "masked":
        start = m.keras.Input((*[None] * (len(shape) - 1), shape[-1]) if m.sizes_vary else shape)
        is_moved = len(shape) > 1 and m.flag()  # the next layer then gets torch's layout
        return start, m.named("Conv#D", start)(shape[-1], 1)(start) if is_moved else start, rows
    kept = random.random((8, shape[0])) < 0.7
    kept[0, :2], kept[1, -2:], kept[:, 2] = False, False, True
    if m.flag():
        start, value = m.keras.Input(shape), m.pick(0.0, -1.0)
        return start, m.layers.Masking(value)(start), np.where(kept[..., None], rows, np.float32(value))
    start = m.keras.Input(shape[:1], dtype=m.pick("int32", "float32"))
    embedding = m.layers.Embedding(11, shape[-1], mask_zero=True, **m.learning("embeddings"))
    return start, embedding(start), random.integers(1, 11, kept.shape) * kept


def _is_usable(x):
    return 2 <= len(x.shape) <= 5 and x.shape[-1] and all(size is None or size > 0 for size in x.shape)


def _attempt(m, name):
    kinds, function = STEPS[name]
    start, x, rows = _start(m, m.pick(*kinds))
    x = function(m, x)
    for _ in range(m.pick(0, 1, 2)):
        if not _is_usable(x):
            return None
        fitting = [one for kinds, one in STEPS.values() if len(x.shape) in map(RANKS.get, kinds)]
        x = m.pick(*fitting)(m, x)
    model = m.keras.Model(start, m.layers.Dense(2)(x))
    random = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            fan_in = np.prod(weight.shape[:-1]) if len(weight.shape) > 1 else 4
            values = random.normal(size=weight.shape) / np.sqrt(fan_in)
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    for layer in model.layers:
        getattr(layer, "finalize_state", str)()
    model(rows, training=True)  # Keras can predict with some models that it cannot train
    expected = model.predict_on_batch(rows)
    model.compile(m.keras.optimizers.SGD(0.01), "mse")
    model.test_on_batch(rows, expected)
    is_sound = 0 < expected.size < 50_000 and np.abs(expected).max() < 1e3
    return (model, rows, expected) if is_sound else None


def random_model(keras, name, seed):
    """A model with the step `name`, rows for it, its predictions, and whether its training is random."""
    for attempt in range(40):
        m = Maker(keras, f"{name} {seed} {attempt}")
        m.sizes_vary = m.random.random() < 0.2
        try:
            if made := _attempt(m, name):
                return *made, m.is_random
        except Exception as error:  # Keras refuses many of the combinations
            refusal = error
    raise AssertionError(f"Keras built no model with {name}") from refusal
