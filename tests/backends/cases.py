"""The models that every backend must get right. Sizes are awkward on purpose, so that tiles overhang."""

from functools import partial

import numpy as np
from onnx import TensorProto

# Layers are also run in 16 bits.
LAYERS, OTHERS = {}, {}
LOWEST = float(np.finfo(np.float32).min)


def among(cases, **variants):
    def register(case):
        named = {f"{case.__name__}-{name}": partial(case, **arguments) for name, arguments in variants.items()}
        cases.update(named or {case.__name__: case})
        return case

    return register


@among(
    LAYERS,
    one_row={"rows": 1, "depth": 520, "columns": 70},
    odd={"rows": 37, "depth": 45, "columns": 51},
    deep={"rows": 130, "depth": 1088, "columns": 96},
    tall={"rows": 9001, "depth": 24, "columns": 40},
    wide={"rows": 300, "depth": 192, "columns": 520},
)
def linear(net, rows, depth, columns):
    return net.Add(net.Gelu(net.linear(net.input(rows, depth), depth, columns)), net.input(rows, columns))


@among(LAYERS)
def batched_products(net):
    a, b, c = net.input(2, 3, 19, 40), net.input(3, 40, 33), net.input(2, 1, 25, 40)
    return [net.MatMul(a, b), net.MatMul(a, net.Transpose(c, perm=[0, 1, 3, 2]))]


@among(
    LAYERS,
    padded={"shape": (2, 64, 13, 11), "filters": 72, "kernel": (3, 3), "pads": [1, 1, 1, 1]},
    strided={"shape": (3, 128, 14, 17), "filters": 32, "kernel": (3, 2), "strides": [2, 3], "pads": [1, 0, 2, 1]},
    skipping={"shape": (2, 40, 15, 15), "filters": 48, "kernel": (1, 1), "strides": [2, 2]},
    stem={"shape": (2, 3, 37, 41), "filters": 64, "kernel": (7, 7), "strides": [2, 2], "pads": [3, 3, 3, 3]},
    patches={"shape": (2, 3, 35, 32), "filters": 40, "kernel": (8, 8), "strides": [8, 8]},
    dilated={"shape": (1, 64, 90), "filters": 20, "kernel": (5,), "dilations": [3], "pads": [6, 6]},
    volume={"shape": (1, 10, 5, 6, 7), "filters": 9, "kernel": (2, 3, 3), "pads": [1, 1, 0, 0, 1, 2]},
    grouped={"shape": (2, 24, 9, 9), "filters": 18, "kernel": (3, 3), "group": 3, "pads": [1, 1, 1, 1]},
    depthwise={"shape": (3, 40, 15, 17), "filters": 40, "kernel": (5, 5), "group": 40, "strides": [2, 2]},
    large_window={"shape": (1, 7, 12, 13), "filters": 7, "kernel": (9, 9), "group": 7, "pads": [4, 4, 4, 4]},
)
def conv(net, shape, filters, kernel, **attributes):
    return net.Relu(net.conv(net.input(*shape), shape[1], filters, kernel, **attributes))


@among(LAYERS, plain={"stride": 1}, strided={"stride": 2})
def shortcut(net, stride):
    """Two products that are added, and one that reads a concatenation."""
    x = net.Relu(net.conv(net.input(3, 8, 13, 15), 8, 128, (1, 1)))
    y = net.Relu(net.conv(x, 128, 64, (1, 1), strides=[stride] * 2))
    z = net.Relu(net.Add(net.conv(y, 64, 192, (1, 1)), net.conv(x, 128, 192, (1, 1), strides=[stride] * 2)))
    return net.conv(net.Concat(y, z, y, axis=1), 320, 40, (1, 1))


@among(LAYERS)
def products_that_only_seem_to_be_added(net):
    def pair():
        return [net.MatMul(net.input(9, 64), net.weights(64, 24, fan_in=64)) for _ in range(2)]

    (a, b), (c, d), (e, f), (g, h) = pair(), pair(), pair(), pair()
    return [net.Add(a, b), net.Sub(c, d), net.Mul(net.Add(e, f), e), net.Add(net.Mul(g, 2.0), net.Relu(h))]


@among(LAYERS)
def some_rows(net):
    """Of the layers after the first, only a few rows are read."""
    x = net.linear(net.input(3, 11, 24), 24, 64)
    normed = net.LayerNormalization(net.Add(x, net.normal(11, 64)), net.normal(64), net.normal(64))
    y = net.Add(net.linear(net.Gelu(net.linear(normed, 64, 40)), 40, 64), normed)
    return [net.Gather(net.Softmax(y), np.int64(-1), axis=1), net.Slice(net.linear(x, 64, 8), [9], [0], [1], [-3])]


@among(LAYERS)
def squeeze_and_excite(net):
    x = net.conv(net.input(3, 8, 13, 14), 8, 16, (1, 1))
    wide = net.silu(net.conv(net.silu(net.conv(x, 16, 88, (1, 1))), 88, 88, (3, 3), group=88, pads=[1, 1, 1, 1]))
    squeezed = net.silu(net.conv(net.ReduceMean(wide, [2, 3]), 88, 6, (1, 1)))
    gated = net.Mul(wide, net.Sigmoid(net.conv(squeezed, 6, 88, (1, 1))))
    return net.Add(net.conv(gated, 88, 16, (1, 1)), x)


@among(LAYERS)
def pools(net):
    x, window = net.conv(net.input(2, 8, 11, 14), 8, 12, (1, 1)), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
    largest = net.MaxPool(x, strides=[2, 2], ceil_mode=1, **window)
    return [largest, net.AveragePool(x, **window), net.GlobalAveragePool(largest)]


@among(
    LAYERS,
    plain={"queries": 197, "keys": 197, "depth": 64},
    masked={"queries": 33, "keys": 70, "depth": 40, "mask": True},
    biased={"queries": 64, "keys": 128, "depth": 32, "bias": True},
    tail={"queries": 130, "keys": 150, "depth": 64, "mask": True},
    long={"queries": 3, "keys": 700, "depth": 128},
    odd={"queries": 9, "keys": 5, "depth": 13, "bias": True},
)
def attention(net, queries, keys, depth, mask=False, bias=False):
    def heads(x, length, order):
        return net.Transpose(net.Reshape(net.linear(x, 16, 3 * depth), [2, length, 3, depth]), perm=order)

    x = net.input(2, keys, 16)
    q = heads(x if queries == keys else net.input(2, queries, 16), queries, [0, 2, 1, 3])
    scores = net.Mul(net.MatMul(q, heads(x, keys, [0, 2, 3, 1])), 0.5 * depth**-0.5)
    if bias:
        scores = net.Add(scores, net.input(1, 3, queries, keys))
    if mask:
        allowed = net.rng.random((2, 1, queries, keys)) < 0.7
        allowed[0, 0, 0] = False
        scores = net.Add(scores, net.Where(net.given(allowed), 0.0, LOWEST))
    return net.MatMul(net.Softmax(scores), heads(x, keys, [0, 2, 1, 3]))


@among(LAYERS)
def mask_beyond_half_range(net):
    allowed = (net.rng.random((6, 50)) < 0.5).astype(np.float32)
    allowed[0] = 0
    mask = net.Mul(net.Sub(1.0, net.given(allowed)), LOWEST)
    scores = net.Add(net.linear(net.input(6, 16), 16, 50), mask)
    return [net.Softmax(scores), net.ReduceMax(net.Softmax(net.Add(scores, -1e12)), [1])]


@among(LAYERS, short={"width": 5}, usual={"width": 768}, long={"width": 70001})
def norms(net, width):
    x = net.Add(net.input(3, width), 3.0)
    return [net.LayerNormalization(x, net.normal(width), net.normal(width)), net.Softmax(net.input(3, width))]


@among(LAYERS, groups={"groups": 4}, channels={"groups": 24})
def norm_across_memory(net, groups):
    """Large enough to be taken apart, with sums that are done in parts."""
    x = net.Add(net.conv(net.input(2, 4, 101, 109), 4, 24, (1, 1)), 3.0)
    normed = net.GroupNormalization(x, net.normal(24), net.normal(24), num_groups=groups)
    return net.conv(net.Mish(normed), 24, 4, (1, 1))


@among(OTHERS)
def long_reductions(net):
    x, numbers = net.input(40_003), net.given(net.rng.integers(-99, -9, (3001, 2)).astype(np.int8))
    return [net.ReduceMean(net.Abs(x)), net.ReduceMax(net.Sub(x, 9.0)), (net.ReduceMax(numbers, [0]), "int8")]


@among(OTHERS)
def many_operands(net):
    """More tensors than a kernel can bind on some devices."""
    return net.Concat(*(net.Sum(*(net.input(3, 5) for _ in range(9))) for _ in range(8)), axis=1)


@among(OTHERS)
def half_model(net):
    x, weights = net.given(net.normal(70, 96).astype(np.float16)), net.weights(96, 50, fan_in=96)
    return [(net.Tanh(net.MatMul(x, weights.astype(np.float16))), "float16")]


@among(OTHERS)
def reductions(net):
    x, numbers = net.input(5, 301, 6), net.given(net.rng.integers(-9, 9, (7, 40)))
    floats = [net.ReduceSum(x, [1]), net.ReduceMax(x, [0, 2]), net.ReduceMean(x), net.ReduceMin(x, [2])]
    ranks = [net.ArgMax(x, axis=1), net.TopK(x, [4], axis=1, largest=0, results=2)[1]]
    integers = [*ranks, net.ReduceSum(numbers, [1]), net.CumSum(numbers, np.int64(1))]
    return [*floats, *((value, "int64") for value in integers)]


@among(OTHERS)
def functions(net):
    special = [0, 1, -1, 0.5, 1e-6, -1e-6, 2.5, 20, -20, np.nan]
    x = net.given(np.concatenate([np.linspace(-6, 6, 1001), special]).astype(np.float32))
    names = "Exp Log Sqrt Sin Cos Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Sigmoid Gelu Softplus Sign Round"
    results = [getattr(net, name)(x) for name in names.split()]
    others = [net.Tan(net.Div(x, 20.0)), net.Pow(x, 5.0), net.Pow(2.5, x), net.Mod(x, 0.7, fmod=1), net.Max(x, 0.0)]
    return net.Concat(*(net.Unsqueeze(net.Atan(value), [0]) for value in results + others), axis=0)


@among(OTHERS, **{name: {"dtype": name} for name in ("int8", "uint16", "int32", "uint32", "int64")})
def integers(net, dtype):
    a, b = (net.given(net.rng.integers(-120, 120, (9, 31)).astype(dtype)) for _ in range(2))
    results = [net.Mul(a, b), net.Div(a, b), net.Mod(a, b), net.BitwiseXor(a, b), net.Where(net.Less(a, b), a, b)]
    return [(net.Concat(*results, axis=0), dtype), (net.Equal(a, b), "bool"), net.Cast(a, to=TensorProto.FLOAT)]


@among(OTHERS)
def large_operands(net):
    dividends, bases = np.float32([1e10, -7e20, 3e37, 5]), np.int32([0, 2, 3, -1])
    powers = net.Pow(net.given(bases), net.given(np.int32([256, 512, 4, 1025])))
    return [net.Mod(net.given(dividends), net.given(np.float32([3, 7, -11, 9])), fmod=1), (powers, "int32")]


@among(OTHERS)
def quantizing(net):
    scales, zero_points = np.float32([0.01, 0.02, 0.05]), np.uint8([128, 0, 77])
    stored = net.QuantizeLinear(net.input(2, 3, 21), scales, zero_points)
    return [(stored, "uint8"), net.DequantizeLinear(stored, scales, zero_points)]


@among(OTHERS)
def views(net):
    x = net.input(4, 6, 10)
    backwards = net.Slice(x, [-1, 1], [-99, 9], [1, 2], [-2, 3])
    twisted = net.Transpose(net.Reshape(net.Transpose(x, perm=[2, 0, 1]), [15, 16]))
    return [backwards, twisted, net.Concat(x, net.Neg(x), net.input(4, 6, 3), axis=2), net.Tile(x, [1, 2, 1])]


@among(OTHERS)
def constant_read_across(net):
    """A table of biases for relative positions, as attention within windows has."""
    table = net.Gather(net.normal(13, 6), net.rng.integers(0, 13, (49, 49)))
    return net.Softmax(net.Add(net.input(2, 6, 49, 49), net.Transpose(table, perm=[2, 0, 1])))


@among(OTHERS)
def pads(net):
    x = net.input(2, 5, 7)
    return [net.Pad(x, [0, 2, 3, 1, 0, 4], mode=mode) for mode in ("constant", "edge", "reflect", "wrap")]


@among(OTHERS)
def gathers(net):
    x, rows = net.input(30, 24), net.given(net.rng.integers(-30, 30, (3, 5)))
    changed = net.ScatterND(x, net.given(np.array([[3], [-1], [3]])), net.input(3, 24), reduction="add")
    return [net.Gather(x, rows), net.Gather(net.Transpose(x), rows, axis=1), changed]


@among(OTHERS)
def resizes(net):
    x = net.input(1, 3, 9, 11)
    enlarged = [net.Resize(x, "", "", [1, 3, 20, 17], mode=mode) for mode in ("nearest", "linear", "cubic")]
    return [*enlarged, net.Resize(x, "", "", [1, 3, 3, 4], mode="linear", antialias=1)]


@among(OTHERS)
def sizes_that_only_happen_to_be_equal(net):
    x, y = (net.given(net.normal(2, 4, 5, 3), [None, 4, None, None]) for _ in range(2))
    filters = net.given(net.normal(4, 3, 2, 2), [None] * 4)
    return [net.Concat(x, y, axis=1), net.MatMul(x, net.Transpose(y, perm=[0, 1, 3, 2])), net.ConvTranspose(x, filters)]


def many_tiles(net):
    """Big enough for the tilings that keep a whole card busy."""
    x = net.input(8100, 576)
    return net.Add(net.linear(net.Gelu(net.linear(x, 576, 1500)), 1500, 576), x)


def encoder(net, batch=2, length=19):
    """A transformer block whose batch and length are open."""
    ids = net.given(net.rng.integers(0, 50, (batch, length)), ["batch", "length"])
    x = net.LayerNormalization(net.Gather(net.normal(50, 64), ids), net.normal(64), net.normal(64))
    q, k, v = (net.Transpose(net.Reshape(net.linear(x, 64, 64), [0, 0, 2, 32]), perm=[0, 2, 1, 3]) for _ in range(3))
    weights = net.Softmax(net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), 0.05))
    mixed = net.Reshape(net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, 64])
    return [net.Add(net.linear(mixed, 64, 64), x), net.Gather(net.linear(x, 64, 8), np.int64(-1), axis=1)]


def detector(net, batch=2, height=20, width=27):
    """Convolutions whose batch and image size are open."""
    x = net.given(net.normal(batch, 3, height, width), ["batch", 3, "height", "width"])
    x = net.Relu(net.conv(x, 3, 64, (3, 3), strides=[2, 2], pads=[1, 1, 1, 1]))
    halved = net.Relu(net.conv(x, 64, 64, (1, 1), strides=[2, 2]))
    x = net.Add(net.conv(halved, 64, 64, (1, 1)), net.conv(x, 64, 64, (1, 1), strides=[2, 2]))
    x = net.conv(net.conv(x, 64, 16, (3, 3), pads=[1, 1, 1, 1]), 16, 16, (3, 3), group=16, pads=[1, 1, 1, 1])
    return [net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear"), net.GlobalAveragePool(x)]
