"""One-operator models. Each case is a node, which LiteRT can run too."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from flatbuffer_models import (
    BUILTIN,
    REFERENCE,
    XNNPACK,
    Node,
    Tensor,
    constant,
    given,
    ints,
    one,
    options,
    table,
    variable,
)
from flatbuffers import flexbuffers

rng = np.random.default_rng(0)
CASES = []
SAME, VALID = 0, 1
QUANTIZED = ["int8", "uint8", "int16"]


@dataclass
class Case:
    node: Node
    exact_steps: int = 0
    """How far the reference backend's integers may be from LiteRT's."""
    steps: int = 1
    """The same for the other backends' quantised results."""
    share: float = 1e-5
    kernels: object = REFERENCE


def case(name, inputs, outputs=None, settings=None, intermediates=(), **tolerance):
    outputs = outputs or Tensor(inputs[0].dtype)
    node = Node(name, inputs, outputs if isinstance(outputs, list) else [outputs], settings, intermediates)
    CASES.append(Case(node, **tolerance))


def real(*shape, low=-2.0, high=2.0, make=given):
    return make(rng.uniform(low, high, shape), "float32")


def weights(*shape, spread=0.5):
    return real(*shape, low=-spread, high=spread, make=constant)


def whole(*shape, low=-9, high=9, dtype="int32", make=given, **more):
    return make(rng.integers(low, high, shape), dtype, **more)


def truths(*shape):
    return given(rng.random(shape) < 0.5)


def result(dtype, reach):
    """An output of any number format that holds about -reach to reach."""
    if dtype == "float32":
        return Tensor()
    zero = {"int8": -7, "uint8": 120, "int16": 0}[dtype]
    return Tensor(dtype, scale=reach * rng.uniform(1.9, 2.1) / 2 ** np.iinfo(dtype).bits, zero=zero)


def activations(dtype, *shape, reach=2.0):
    if dtype == "float32":
        return real(*shape, low=-reach, high=reach)
    info, like = np.iinfo(dtype), result(dtype, reach)
    zero = like.zero + (0 if dtype == "int16" else 12)
    return whole(*shape, low=info.min, high=info.max + 1, dtype=dtype, scale=like.scale, zero=zero)


def like(x):
    return Tensor(x.dtype, scale=x.scale, zero=x.zero)


def layer(x, shape, axis=0, per_channel=True):
    """Weights and a bias for the input's number format. Filters lie along `axis`."""
    if x.dtype == "float32":
        return [weights(*shape), weights(shape[axis])]
    if x.dtype == "uint8":
        w = whole(*shape, low=0, high=256, dtype="uint8", make=constant, scale=0.0031, zero=141)
    else:
        w = signed_weights(shape, axis, per_channel)
    dtype, reach = "int64" if x.dtype == "int16" else "int32", int(100 / x.scale)
    return [w, whole(shape[axis], low=-reach, high=reach, dtype=dtype, make=constant, scale=x.scale * w.scale)]


def signed_weights(shape, axis=0, per_channel=False):
    scale = rng.uniform(0.002, 0.004, shape[axis]) if per_channel else 0.0031
    return whole(*shape, low=-127, high=128, dtype="int8", make=constant, scale=scale, axis=axis)


def arithmetic():
    for name in ["ABS", "NEG", "SIGN", "CEIL", "FLOOR", "ROUND", "EXP", "SIN", "COS", "SQUARE", "ZEROS_LIKE"]:
        case(name, [real(3, 17)])
    for name in ["LOG", "SQRT", "RSQRT"]:
        case(name, [real(3, 17, low=0.1)])
    for name, dtype, activation in product(["ADD", "SUB", "MUL"], ["float32", *QUANTIZED], [0, 3]):
        operands = [activations(dtype, 2, 9, 70), activations(dtype, *[(2, 9, 70), (70,)][activation > 0], reach=3)]
        case(name, operands, result(dtype, 5), options(name.title(), fusedActivationFunction=activation))
    case("DIV", [real(3, 5), real(5, low=0.5)], settings=options("Div", fusedActivationFunction=2))
    for name in ["ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "BITWISE_XOR"]:
        case(name, [whole(4, 4), given([3, -2, 5, -4], "int32")])
    for name in ["FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "ATAN2", "ADD_N"]:
        case(name, [real(4, 5), real(4, 5)])
    case("POW", [real(4, 5, low=0.1), real(5)])
    case("RIGHT_SHIFT", [whole(9), whole(9, low=0, high=4)])
    case("SQUARED_DIFFERENCE", [activations("int8", 99), activations("int8", 99)], result("int8", 9), exact_steps=1)
    for name in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
        case(name, [whole(6, 5, low=0, high=3), whole(5, low=0, high=3)], Tensor("bool"))
    case("LESS", [activations("int8", 50), activations("int8", 50, reach=1)], Tensor("bool"))
    case("LOGICAL_AND", [truths(4, 5), truths(5)])
    case("LOGICAL_OR", [truths(4, 5), truths(5)])
    case("LOGICAL_NOT", [truths(4, 5)])
    case("SELECT", [truths(4), real(4, 4), real(4, 4)], Tensor())
    case("SELECT_V2", [truths(4), real(4, 4), real(4, 1)], Tensor())
    case("BUCKETIZE", [real(30)], Tensor("int32"), options("Bucketize", boundaries=[-1, 0, 1.5]))
    for source, target in [("float32", "int32"), ("uint8", "float32"), ("int32", "bool"), ("float32", "complex64")]:
        case("CAST", [given(rng.uniform(0, 9, 12), source)], Tensor(target))
    case("FAKE_QUANT", [real(99)], settings=options("FakeQuant", min=-1.1, max=1.4, numBits=8))
    for name in ["REAL", "IMAG", "COMPLEX_ABS"]:
        case(name, [given(rng.normal(size=(3, 4)) + 1j * rng.normal(size=(3, 4)), "complex64")], Tensor())


def conversions():
    for dtype in QUANTIZED:
        case("QUANTIZE", [real(999)], result(dtype, 1.5))
        case("QUANTIZE", [activations("int8", 999)], result(dtype, 1.5))
        case("DEQUANTIZE", [activations(dtype, 999)], Tensor())
    case("QUANTIZE", [given(np.arange(-20, 20) / 4, "float32")], Tensor("int8", scale=0.5))
    case("QUANTIZE", [activations("int16", 99)], Tensor("int32", scale=1e-5))
    case("DEQUANTIZE", [given(rng.normal(size=20), "float16")], Tensor())
    case("DEQUANTIZE", [signed_weights((4, 5, 3), axis=1, per_channel=True)], Tensor())
    nibbles = constant(rng.integers(0, 256, 12), "uint8", scale=0.25)
    nibbles.dtype, nibbles.shape = "int4", (4, 6)
    case("DEQUANTIZE", [nibbles], Tensor())
    # Blocks of 2 by 2 in a matrix of 4 by 6: two in the first row of blocks, and one in the second.
    listed = table("DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=3)
    listed.arraySegments, listed.arrayIndices = (
        table("Int32Vector", values=[0, 2, 3]),
        table("Uint8Vector", values=[0, 2, 1]),
    )
    pair = table("DimensionMetadata", denseSize=2)
    sparsity = table(
        "SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=[pair, listed, pair, pair]
    )
    sparse = constant(np.arange(1, 13), "float32", fields={"sparsity": sparsity})
    sparse.shape = (4, 6)
    case("DENSIFY", [sparse])


def unit_range(dtype, signed):
    """The output that LiteRT demands of an operator whose results lie from 0, or -1, to 1."""
    if dtype == "float32":
        return Tensor()
    if dtype == "int16":
        return Tensor(dtype, scale=2**-15)
    return Tensor(dtype, scale=2**-7 if signed else 2**-8, zero=np.iinfo(dtype).min + 128 * signed)


def nonlinear():
    for dtype in ["float32", "int8", "uint8"]:
        for name in ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"]:
            case(name, [activations(dtype, 2000, reach=8)], result(dtype, 9))
        case("HARD_SWISH", [activations(dtype, 2000, reach=1)], result(dtype, 1))
        case("LEAKY_RELU", [activations(dtype, 999)], result(dtype, 2.5), options("LeakyRelu", alpha=0.2))
        case("PRELU", [activations(dtype, 1, 9, 9, 5), activations(dtype, 1, 1, 5, reach=0.5)], result(dtype, 2.5))
        case("LOGISTIC", [activations(dtype, 999, reach=6)], unit_range(dtype, False))
        case("TANH", [activations(dtype, 999, reach=3)], unit_range(dtype, True))
        case("L2_NORMALIZATION", [activations(dtype, 9, 20)], unit_range(dtype, True), options("L2Norm"), exact_steps=1)
        for columns, beta in [(3, 1.0), (10, 0.6), (1001, 1.0)]:
            scores = activations(dtype, 40, columns, reach=9)
            case("SOFTMAX", [scores], unit_range(dtype, False), options("Softmax", beta=beta))
    for dtype, approximate in product(["float32", "int8"], [False, True]):
        case("GELU", [activations(dtype, 999, reach=4)], result(dtype, 4), options("Gelu", approximate=approximate))
        case("ELU", [activations(dtype, 999)], result(dtype, 2))
    # For 16 bits, LiteRT interpolates in tables where Corten computes the function.
    wide = {"exact_steps": 8, "steps": 8}
    case(
        "SOFTMAX",
        [activations("int16", 9, 10, reach=1)],
        unit_range("int16", False),
        options("Softmax", beta=1),
        **wide,
    )
    case("LOGISTIC", [activations("int16", 999, reach=6)], unit_range("int16", False), **wide)
    case("TANH", [activations("int16", 999, reach=3)], unit_range("int16", True), **wide)
    case("LOG_SOFTMAX", [real(4, 9)])
    case("LOG_SOFTMAX", [activations("int8", 9, 9)], Tensor("int8", scale=1 / 16, zero=127), exact_steps=1)
    settings = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
    # LiteRT's reference kernel leaves out the window's last channel, unlike its default one and TensorFlow.
    case("LOCAL_RESPONSE_NORMALIZATION", [real(1, 3, 3, 8)], settings=settings, kernels=BUILTIN)


def movement():
    for dtype in ["float32", "int8"]:
        x = activations(dtype, 2, 4, 6, 8)
        for name, more, settings in [
            ("RESHAPE", [ints(8, -1)], None),
            ("RESHAPE", [], options("Reshape", newShape=[-1, 3])),
            ("EXPAND_DIMS", [one(-2)], None),
            ("TRANSPOSE", [ints(2, 0, 3, 1)], None),
            ("CONCATENATION", [x], options("Concatenation", axis=-2)),
            ("PACK", [x], options("Pack", valuesCount=2, axis=1)),
            ("SLICE", [ints(0, 1, 2, 3), ints(1, -1, 2, 4)], None),
            ("REVERSE_V2", [ints(2)], None),
            ("PAD", [constant([[0, 0], [1, 2], [2, 0], [0, 3]], "int32")], None),
            ("MIRROR_PAD", [constant([[0, 0], [1, 2], [2, 0], [0, 3]], "int32")], options("MirrorPad", mode=0)),
            ("MIRROR_PAD", [constant([[0, 0], [1, 2], [2, 0], [0, 3]], "int32")], options("MirrorPad", mode=1)),
            ("DILATE", [ints(1, 2, 3, 2), given(7, dtype)], None),
            ("TILE", [ints(1, 2, 1, 3)], None),
            ("BROADCAST_TO", [ints(3, 2, 4, 6, 8)], None),
            ("DEPTH_TO_SPACE", [], options("DepthToSpace", blockSize=2)),
            ("SPACE_TO_DEPTH", [], options("SpaceToDepth", blockSize=2)),
            ("SPACE_TO_BATCH_ND", [ints(2, 3), constant([[1, 1], [0, 3]], "int32")], None),
            ("BATCH_TO_SPACE_ND", [ints(2, 1), constant([[1, 2], [0, 1]], "int32")], None),
            ("GATHER", [whole(2, 3, low=0, high=6)], options("Gather", axis=2)),
            ("GATHER", [whole(2, 3, 2, low=0, high=6)], options("Gather", axis=2, batchDims=1)),
            ("GATHER_ND", [whole(5, 2, low=0, high=2)], None),
        ]:
            case(name, [x, *more], like(x), settings)
        case("UNPACK", [x], [like(x) for _ in range(4)], options("Unpack", num=4, axis=1))
        case("SPLIT", [one(2), x], [like(x) for _ in range(3)], options("Split", numSplits=3))
        case("SPLIT_V", [x, ints(1, -1, 3), one(-1)], [like(x) for _ in range(3)], options("SplitV", numSplits=3))
    case("BATCH_TO_SPACE_ND", [real(12, 2, 3, 2), ints(2, 3), constant([[0, 1], [2, 0]], "int32")])
    unequal = [activations("uint8", 40, 9), activations("uint8", 40, 5, reach=3)]
    case("CONCATENATION", unequal, result("uint8", 3), options("Concatenation", axis=1))
    case("PADV2", [real(3, 4), constant([[1, 0], [2, 1]], "int32"), one(1.5, "float32")])
    for axes in [[], [-1]]:
        case("SQUEEZE", [real(1, 3, 1)], settings=options("Squeeze", squeezeDims=axes))
    for starts, ends, steps, masks in [
        ([1, -1, 0], [3, 0, 9], [1, -2, 2], {}),
        ([1, 2, -2], [2, 0, 0], [-1, 1, 1], {"beginMask": 1, "endMask": 3, "shrinkAxisMask": 4}),
        ([0, 0, 1], [0, 0, 4], [1, 1, 1], {"ellipsisMask": 2, "newAxisMask": 1}),
        ([1, 1, 2], [2, 3, 2], [1, 1, 1], {"offset": True}),
    ]:
        case(
            "STRIDED_SLICE",
            [real(4, 5, 6), ints(*starts), ints(*ends), ints(*steps)],
            None,
            options("StridedSlice", **masks),
        )
    case("SHAPE", [real(2, 3)], Tensor("int32"), options("Shape", outType=2))
    case("RANK", [real(2, 3)], Tensor("int32"))
    case("FILL", [given([2, 3], "int32"), real()], Tensor())
    case("BROADCAST_ARGS", [given([2, 1, 3], "int32"), given([4, 1], "int32")])
    for dtype, bounds in [("int32", (9, 0, -2)), ("float32", (0.5, 3, 0.75))]:
        case("RANGE", [given(bound, dtype) for bound in bounds])


def indexing():
    for rows in [weights(9, 4), signed_weights((9, 4)), signed_weights((9, 4), per_channel=True)]:
        case("EMBEDDING_LOOKUP", [whole(5, low=0), rows], Tensor())
    case("SCATTER_ND", [whole(6, 1, low=0, high=4), real(6, 3), ints(4, 3)], Tensor())
    places = given([[0, 1], [2, 2]], "int32")
    case("SPARSE_TO_DENSE", [places, ints(3, 4), real(2), real()], Tensor(), options("SparseToDense"))
    case("DYNAMIC_UPDATE_SLICE", [real(4, 5, 3), real(2, 2, 3), given([1, 9, 0], "int32")])
    for axis in [-1, 0]:
        case("ONE_HOT", [whole(2, 3, low=-1, high=6), one(5), real(), real()], Tensor(), options("OneHot", axis=axis))
    case("WHERE", [truths(4, 5)], Tensor("int64"))
    case("UNIQUE", [whole(20)], [Tensor("int32"), Tensor("int32")], options("Unique"))
    case("REVERSE_SEQUENCE", [real(3, 5, 2), given([5, 1, 3], "int32")], None, options("ReverseSequence", seqDim=1))
    case("MATRIX_DIAG", [real(2, 3)])
    case("MATRIX_SET_DIAG", [real(2, 3, 4), real(2, 3)])
    case("SEGMENT_SUM", [real(5, 2), given([0, 0, 1, 2, 2], "int32")])
    for name in ["SUM", "PROD", "MAX", "MIN"]:
        case(f"UNSORTED_SEGMENT_{name}", [real(5, 2), given([2, -1, 0, 2, 1], "int32"), one(3)])


def reductions():
    for dtype, keep in product(["float32", *QUANTIZED], [False, True]):
        x, settings = activations(dtype, 2, 7, 7, 40), options("Reducer", keepDims=keep)
        case("MEAN", [x, ints(1, 2)], result(dtype, 0.6), settings)
        case("SUM", [x, ints(-2)], result(dtype, 9), settings)
        case("REDUCE_MAX", [x, ints(1)], like(x), settings)
        case("REDUCE_MIN", [x, ints(0, 2)], like(x), settings)
    case("REDUCE_PROD", [real(3, 4), ints(1)], settings=options("Reducer"))
    case("REDUCE_ANY", [truths(9, 2), ints(1)], settings=options("Reducer"))
    case("REDUCE_ALL", [truths(9, 2), ints(1)], settings=options("Reducer"))
    for x in [real(4, 30, 3), whole(4, 30, 3, dtype="int8")]:
        case("ARG_MAX", [x, ints(1)], Tensor("int32"), options("ArgMax", outputType=2))
        case("ARG_MIN", [x, ints(-1)], Tensor("int64"), options("ArgMin", outputType=4))
        case("TOPK_V2", [x, one(2)], [like(x), Tensor("int32")])
    for exclusive, reverse in product([False, True], repeat=2):
        case("CUMSUM", [real(3, 5, 2), one(1)], settings=options("Cumsum", exclusive=exclusive, reverse=reverse))
    for lengths in [(1, 16), (4, 8)]:
        case("RFFT2D", [real(2, 3, 12), ints(*lengths)], Tensor("complex64"))


def slides(kind, padding, stride, activation=0, **more):
    return options(
        kind, padding=padding, strideH=stride, strideW=1 + stride // 2, fusedActivationFunction=activation, **more
    )


def windows():
    for dtype, (padding, stride) in product(["float32", *QUANTIZED], [(SAME, 1), (SAME, 3), (VALID, 2)]):
        x = activations(dtype, 2, 11, 10, 20)
        pool = slides("Pool2D", padding, stride, 3 * padding, filterHeight=3, filterWidth=2)
        case("AVERAGE_POOL_2D", [x], like(x), pool)
        case("MAX_POOL_2D", [x], like(x), pool)
        spaced = {"dilationHFactor": 1 + padding}
        case(
            "CONV_2D",
            [x, *layer(x, (24, 3, 2, 20))],
            result(dtype, 8),
            slides("Conv2D", padding, stride, stride % 2, **spaced),
        )
        for times in [1, 2]:
            settings = slides("DepthwiseConv2D", padding, stride, 3 * padding, depthMultiplier=times, **spaced)
            case("DEPTHWISE_CONV_2D", [x, *layer(x, (1, 3, 3, 20 * times), 3)], result(dtype, 3), settings)
        w, bias = layer(x, (5, 3, 4, 20))
        size = (11 * stride + padding, 10 * (1 + stride // 2) + 2 * padding)
        case(
            "TRANSPOSE_CONV",
            [ints(2, *size, 5), w, x, bias],
            result(dtype, 8),
            slides("TransposeConv", padding, stride),
        )
    for dtype in ["float32", "int8"]:
        x = activations(dtype, 1, 6, 6, 12)
        case("CONV_2D", [x, *layer(x, (6, 3, 3, 4))], result(dtype, 4), slides("Conv2D", SAME, 1))
    case("L2_POOL_2D", [real(1, 7, 7, 3)], settings=slides("Pool2D", SAME, 2, filterHeight=3, filterWidth=2))
    for padding, size in [(SAME, (8, 10, 12)), (VALID, (8, 11, 12))]:
        volume = slides("Conv3D", padding, 2, 1, strideD=2)
        case("CONV_3D", [real(1, 4, 5, 6, 3), weights(2, 3, 2, 3, 4), weights(4)], settings=volume)
        case(
            "CONV_3D_TRANSPOSE",
            [ints(1, *size, 4), weights(2, 3, 2, 4, 3), real(1, 4, 5, 6, 3), weights(4)],
            Tensor(),
            volume,
        )
    corners = [(False, False), (True, False), (False, True)]
    for dtype, (align, half), size in product(["float32", "int8", "uint8"], corners, [(28, 8), (46, 3)]):
        x, flags = activations(dtype, 1, 14, 4, 9), {"alignCorners": align, "halfPixelCenters": half}
        # For int8, LiteRT's reference places its samples only to ten bits.
        steps = 7 if dtype == "int8" and (align or size == (46, 3)) else 1
        case("RESIZE_BILINEAR", [x, ints(*size)], like(x), options("ResizeBilinear", **flags), steps=steps)
        case("RESIZE_NEAREST_NEIGHBOR", [x, ints(*size)], like(x), options("ResizeNearestNeighbor", **flags))
    for padding, kernel in [(1, 2), (1, 4), (2, 3)]:
        inputs, settings = [real(1, 5, 6, 4), weights(3, kernel, kernel, 4), weights(3)], np.int32([padding, 2, 2])
        grown = Tensor(shape=(1, 10 + padding // 2, 12 + padding // 2, 3))
        case("Convolution2DTransposeBias", inputs, grown, settings.tobytes(), kernels=XNNPACK)


def products():
    for dtype, keep in product(["float32", *QUANTIZED], [False, True]):
        x = activations(dtype, 2, 7, 50)
        settings = options("FullyConnected", keepNumDims=keep, fusedActivationFunction=int(keep))
        case("FULLY_CONNECTED", [x, *layer(x, (70, 50), per_channel=keep)], result(dtype, 6), settings)
    for dtype, (first, second) in product(["float32", "int8"], [(False, False), (True, False), (False, True)]):
        operands = [activations(dtype, 2, 3, 9, 9), activations(dtype, 3, 9, 9)]
        case("BATCH_MATMUL", operands, result(dtype, 9), options("BatchMatMul", adjX=first, adjY=second))
    for flag, batch in product([False, True], [1, 3]):
        dense, x = options("FullyConnected", asymmetricQuantizeInputs=flag), real(batch, 6, 6, 8, low=-1)
        case("FULLY_CONNECTED", [x, signed_weights((20, 48), 0, flag), weights(20)], settings=dense)
        case("CONV_2D", [x, signed_weights((5, 3, 3, 8), 0, flag), weights(5)], settings=slides("Conv2D", SAME, 1))
        separate = slides("DepthwiseConv2D", SAME, 1, depthMultiplier=1)
        case("DEPTHWISE_CONV_2D", [x, signed_weights((1, 3, 3, 8), 3, True), weights(8)], settings=separate)
        case(
            "BATCH_MATMUL",
            [real(batch, 6, 8, low=-1), signed_weights((8, 5))],
            settings=options("BatchMatMul", asymmetricQuantizeInputs=flag),
        )


def lstm_weights(coupled=False, peepholes=False, projection=False):
    """For 5 inputs and 8 cells. With a projection, there are 6 outputs."""

    def gates(*shape, count=4):
        return [None if coupled and gate == 0 else weights(*shape) for gate in range(count)]

    narrow = [weights(6, 8), weights(6)] if projection else [None] * 2
    return [
        *gates(8, 5),
        *gates(8, 8 - 2 * projection),
        *(gates(8, count=3) if peepholes else [None] * 3),
        *gates(8),
        *narrow,
    ]


def recurrent():
    tanh = {"fusedActivationFunction": 4}
    for coupled, peepholes, projection, norms in product([False, True], repeat=4):
        rest = [*lstm_weights(coupled, peepholes, projection), variable(2, 8 - 2 * projection), variable(2, 8)]
        rest += [weights(8) if norms and not (coupled and gate == 0) else None for gate in range(4)]
        clips = {"cellClip": 0.5 * peepholes, "projClip": 0.4, **tanh}
        case("LSTM", [real(2, 5), *rest], settings=options("LSTM", **clips))
        settings = options("UnidirectionalSequenceLSTM", timeMajor=coupled, **clips)
        case("UNIDIRECTIONAL_SEQUENCE_LSTM", [real(*[(2, 3), (3, 2)][coupled], 5), *rest], settings=settings)
    both = [*lstm_weights(), *lstm_weights(peepholes=True), *(variable(2, 8) for _ in range(4)), *[None] * 9]
    case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [real(3, 2, 5), *both],
        [Tensor(), Tensor()],
        options("BidirectionalSequenceLSTM", **tanh),
    )

    x, output = activations("int8", 2, 3, 5), {"scale": 1 / 128, "zero": 3}
    matrices = [signed_weights((8, columns)) for columns in (5, 8) for _ in range(4)]
    biases = [whole(8, low=-9999, high=9999, make=constant, scale=x.scale * 0.0031) for _ in range(4)]
    states = [variable(2, 8, dtype="int8", **output), variable(2, 8, dtype="int16", scale=2**-11)]
    inner = [*(Tensor("int16", scale=2**-12) for _ in range(4)), Tensor("int8", **output)]
    inputs, settings = (
        [x, *matrices, *[None] * 3, *biases, None, None, *states],
        options("UnidirectionalSequenceLSTM", **tanh),
    )
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, Tensor("int8", **output), settings, inner, exact_steps=1)

    plain = [weights(8, 5), weights(8, 8), weights(8), variable(2, 8)]
    case("RNN", [real(2, 5), *plain], settings=options("RNN", fusedActivationFunction=1))
    case("UNIDIRECTIONAL_SEQUENCE_RNN", [real(2, 3, 5), *plain], settings=options("SequenceRNN", **tanh))
    settings = options("SVDF", rank=2, fusedActivationFunction=1)
    case("SVDF", [real(2, 5), weights(8, 5), weights(8, 3), weights(4), variable(2, 24)], settings=settings)
    times = whole(8, 3, low=-9999, high=9999, dtype="int16", make=constant, scale=1e-4)
    bias, state = (
        whole(4, low=-(10**7), high=10**7, make=constant, scale=1e-8),
        variable(2, 24, dtype="int16", scale=1e-4),
    )
    case("SVDF", [activations("int8", 2, 5), signed_weights((8, 5)), times, bias, state], result("int8", 3), settings)


def detection():
    corners = rng.uniform(0, 1, (40, 2))
    boxes = given(np.hstack([corners, corners + rng.uniform(0.3, 0.6, (40, 2))]), "float32")
    for most in [5, 50]:
        inputs = [boxes, real(40, low=0, high=1), one(most), one(0.3, "float32"), one(0.2, "float32")]
        case("NON_MAX_SUPPRESSION_V4", inputs, [Tensor("int32"), Tensor("int32")])
        for sigma in [0, 0.5]:
            case(
                "NON_MAX_SUPPRESSION_V5", [*inputs, one(sigma, "float32")], [Tensor("int32"), Tensor(), Tensor("int32")]
            )
    anchors = constant(np.hstack([corners, rng.uniform(0.3, 0.6, (40, 2))]), "float32")
    for regular, per_box in [(False, 1), (False, 2), (True, 1)]:
        settings = {
            "max_detections": 6,
            "max_classes_per_detection": per_box,
            "num_classes": 3,
            "use_regular_nms": regular,
        }
        settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "detections_per_class": 4}
        settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
        inputs = [real(1, 40, 4), real(1, 40, 4, low=0, high=1), anchors]
        case("TFLite_Detection_PostProcess", inputs, [Tensor() for _ in range(4)], flexbuffers.Dumps(settings))


def corners():
    """Where LiteRT's kernels do something other than the obvious."""
    extremes = given([-3e9, 3e9, 300, -300, -1.5, 1e20, np.inf, -np.inf, np.nan, 0.4], "float32")
    for dtype in ["int8", "uint8", "int32", "uint32", "int64"]:
        case("CAST", [extremes], Tensor(dtype))
    for source, target in [("float32", "int32"), ("float32", "uint8"), ("int16", "int64")]:
        case("BITCAST", [given(rng.uniform(-99, 99, (3, 4)), source)], Tensor(target))
    case("FLOOR_DIV", [given([2**31 - 1, -(2**31)], "int32"), given([-2, 3], "int32")])
    for dtype, bits in [("int8", [-1, 7, 99]), ("uint8", [0, 8, 9])]:
        case("RIGHT_SHIFT", [given(np.int64([100, -100, -56]).astype(dtype)), given(bits, dtype)])
    points = np.float32(list(product([0, -0.0, 1, -1, np.inf, -np.inf], repeat=2)))
    case("ATAN2", [given(points[:, 0]), given(points[:, 1])])
    for name in ["SELECT", "SELECT_V2"]:
        case(name, [truths(1), real(), real()], Tensor())
    case("ONE_HOT", [whole(2, low=0, high=3), one(3), real(1, 1, 1), real(1)], Tensor(), options("OneHot", axis=-1))
    case("SPARSE_TO_DENSE", [given([1, 3], "int32"), ints(5), real(), real(1, 1)], Tensor(), options("SparseToDense"))
    case("SUM", [real(), ints(0)], settings=options("Reducer"))
    case("RESHAPE", [real(4, 3), constant([3, 4], "int64")], settings=options("Reshape", newShape=[2, 6]))
    for start, end, step, offset in [(-9, -9, -1, False), (-9, 2, 1, True), (9, -2, -1, True)]:
        case(
            "STRIDED_SLICE", [real(4), ints(start), ints(end), ints(step)], None, options("StridedSlice", offset=offset)
        )
    case("FULLY_CONNECTED", [real(2, 8), weights(2, 8), weights(2, 1)], settings=options("FullyConnected"))
    case("FULLY_CONNECTED", [real(3, 0), weights(2, 0), None], settings=options("FullyConnected"))
    operands = [activations("int8", 2, 8), activations("int8", 8, 3)]
    case("BATCH_MATMUL", operands, Tensor("int32", scale=0.001), options("BatchMatMul"), steps=0)

    z, border = (
        given(rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3)), "complex64"),
        constant([[1, 0], [0, 1]], "int32"),
    )
    case("MUL", [z, given([2 + 1j, 1j, -3], "complex64")], settings=options("Mul"))
    case("TILE", [z, ints(1, 2)])
    case("BROADCAST_TO", [z, ints(2, 2, 3)])
    case("MIRROR_PAD", [z, border], settings=options("MirrorPad"))
    case("FILL", [ints(2), given(1 + 2j, "complex64")], Tensor("complex64"))

    def legacy(*shape):
        return whole(*shape, low=0, high=256, dtype="uint8", make=constant, scale=0.003)

    # LiteRT rounds these layers' inputs to bytes, and Corten does not.
    rounded, states = {"share": 0.03}, [variable(2, 8), variable(2, 8)]
    case("EMBEDDING_LOOKUP", [whole(5, low=0), legacy(9, 4)], Tensor())
    case("RNN", [real(2, 5), legacy(8, 5), legacy(8, 8), weights(8), states[0]], settings=options("RNN"), **rounded)
    case(
        "SVDF",
        [real(2, 5), legacy(8, 5), legacy(8, 3), weights(4), variable(2, 24)],
        settings=options("SVDF", rank=2),
        **rounded,
    )
    gates = [*(legacy(8, width) for width in (5, 8) for _ in range(4)), *lstm_weights()[8:]]
    case("LSTM", [real(2, 5), *gates, *states], settings=options("LSTM", fusedActivationFunction=4), **rounded)
    sign_bit = options("RNN", fusedActivationFunction=5)
    case("RNN", [real(2, 5), weights(8, 5), weights(8, 8), weights(8), states[0]], settings=sign_bit)


for family in [
    arithmetic,
    conversions,
    nonlinear,
    movement,
    indexing,
    reductions,
    windows,
    products,
    recurrent,
    detection,
]:
    family()
ORDINARY = CASES.copy()
corners()


def label(case):
    return "-".join([case.node.name, *dict.fromkeys(tensor.dtype for tensor in case.node.inputs if tensor)])
