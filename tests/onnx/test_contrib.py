"""The com.microsoft operators, against ONNX Runtime."""

import numpy as np
import pytest
from ml_dtypes import int4
from onnx import helper
from oracles import Constant, assert_agrees, check, f32, floats, i32, i64, integers, single

each = pytest.mark.parametrize


def ms(name, *inputs, **options):
    check(f"com.microsoft.{name}", *inputs, **options)


def codes(*shape, dtype=np.uint8):
    # Without VNNI, ONNX Runtime's own sums saturate unless the weights leave a bit free.
    return integers(-64, 64, *shape, dtype=dtype) if dtype == np.int8 else integers(0, 256, *shape, dtype=dtype)


def scales(*shape):
    return np.asarray(np.abs(floats(*shape)) / 100 + 0.01, np.float32)


def test_activations():
    ms("Gelu", floats(3, 8))
    ms("BiasGelu", floats(3, 8), floats(8))
    ms("FastGelu", floats(3, 8), floats(8))
    ms("FastGelu", floats(3, 8))
    ms("QuickGelu", floats(3, 8))


@each("options", [{"transA": 1}, {"transB": 1, "alpha": 0.5}, {"transBatchA": 1, "transBatchB": 1, "transA": 1}])
def test_fused_matmul(options):
    ms("FusedMatMul", floats(4, 4, 4, 4), floats(4, 4, 4, 4), **options)


@each("name", ["Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Selu", "Softsign", "Tanh", "ThresholdedRelu"])
def test_fused_gemm(name):
    options = {"activation": name, "activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.5}
    ms("FusedGemm", floats(3, 4), Constant(floats(5, 4)), floats(5), alpha=0.5, beta=2.0, transB=1, **options)


def test_norms():
    x, skip, vectors = floats(2, 3, 8), floats(2, 3, 8), [floats(8) for _ in range(3)]
    ms("SkipLayerNormalization", x, skip, *vectors, outputs=["y", "", "", "sum"])
    ms("SkipLayerNormalization", x, skip[0], vectors[0], epsilon=0.1)
    ms("SkipSimplifiedLayerNormalization", x, skip, *vectors[:2], outputs=["y", "", "", "sum"], epsilon=1e-5)
    check("SimplifiedLayerNormalization", x, vectors[0], epsilon=1e-5, outputs=2)
    ids, tables = [integers(0, 2, 2, 3, dtype=np.int32) for _ in range(2)], [Constant(floats(5, 8)) for _ in range(3)]
    ms("EmbedLayerNormalization", *ids, *tables, *map(Constant, vectors[:2]), i32([[1, 1, 0], [1, 0, 0]]), outputs=3)


MASKS = [None, i32([5, 3]), i32([5, 4, 1, 0]), i32([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]]), i32([np.tri(5)] * 2)]


@each("mask", MASKS)
def test_attention(mask):
    x, weights, bias = floats(2, 5, 8), Constant(floats(8, 24) / 3), Constant(floats(24))
    ms("Attention", x, weights, bias, mask, num_heads=2)
    ms("Attention", x, weights, bias, mask, None, floats(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[6, 6, 12])


def test_attention_with_a_past():
    x, weights, bias = floats(2, 3, 8), Constant(floats(8, 24) / 3), Constant(floats(24))
    ms("Attention", x, weights, bias, None, floats(2, 2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=2)


def test_quantized_attention():
    weights = Constant(codes(8, 24, dtype=np.int8))
    parameters = [f32(0.01), Constant(scales(24)), i32([5, 3]), np.uint8(120)]
    ms("QAttention", codes(2, 5, 8), weights, Constant(floats(24)), *parameters, num_heads=2)


@each("mask", [None, MASKS[1], MASKS[3]])
def test_multi_head_attention(mask):
    q, k, v = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 12)
    ms("MultiHeadAttention", q, k, v, floats(28), mask, floats(2, 1, 3, 5), num_heads=2)
    ms("MultiHeadAttention", q, floats(2, 2, 5, 4), floats(2, 2, 5, 4), floats(24), mask, num_heads=2, scale=0.3)
    past = [floats(2, 2, 2, 4) for _ in range(2)]
    ms("MultiHeadAttention", q, q * 2, -q, floats(24), mask, None, *past, num_heads=2, unidirectional=1, outputs=3)


@each("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, positions = [floats(10, 4), floats(10, 4)], integers(0, 10, 2, 3)
    ms("RotaryEmbedding", floats(2, 3, 16), positions, *tables, interleaved=interleaved)
    ms("RotaryEmbedding", floats(2, 2, 3, 8), i64([4]), *tables, interleaved=interleaved)
    ms("RotaryEmbedding", floats(2, 3, 24), positions, *tables, num_heads=2, rotary_embedding_dim=8)


def group_query_inputs(batch, new, past, lengths=None, packed=False):
    lengths = i32(lengths or [past + new] * batch)
    operands = [floats(batch, new, 128), None, None] if packed else [floats(batch, new, 16 * n) for n in (4, 2, 2)]
    caches = [floats(batch, 2, past, 16) for _ in range(2)]
    return [*operands, *caches, lengths - 1, lengths.max()]


@each("packed", [False, True])
@each(
    "options",
    [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}, {"local_window_size": 3}, {"softcap": 2.0}],
    ids=str,
)
def test_group_query_attention_as_the_cache_grows(options, packed):
    tables = [Constant(floats(20, 8)) for _ in range(2)] if "do_rotary" in options else []
    calls = [group_query_inputs(*sizes, packed=packed) for sizes in [(2, 5, 0), (2, 1, 5), (2, 1, 6), (1, 3, 7)]]
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **options}
    built = [single("com.microsoft.GroupQueryAttention", *inputs, *tables, **options) for inputs in calls]
    assert_agrees(built[0][0], *(feeds for _, feeds in built))


def test_group_query_attention_on_ragged_batches_and_buffers():
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    tables = [Constant(floats(20, 8)) for _ in range(2)]
    for lengths, room in [([7, 4], 6), ([5, 5], 9), ([3, 6], 9)]:
        inputs = group_query_inputs(2, 1, room, lengths)
        inputs[5] = inputs[5].reshape(2, 1) if room == 6 else inputs[5]
        for entry, length in enumerate(lengths):
            inputs[3][entry, :, length - 1 :] = inputs[4][entry, :, length - 1 :] = 0
        ms("GroupQueryAttention", *inputs, *tables, **options)


def test_group_query_attention_with_a_bias_and_sinks():
    extras = [None, None, None, floats(1, 4, 3, 7), floats(4)]
    ms("GroupQueryAttention", *group_query_inputs(1, 3, 4), *extras, num_heads=4, kv_num_heads=2, outputs=3)


@each("bits", [2, 4, 8])
@each("zero_points", [None, "packed", "plain"])
@each("depth, columns, block", [(64, 48, 32), (100, 7, 16), (256, 70, 128), (96, 130, 32)])
def test_matmul_n_bits(bits, zero_points, depth, columns, block):
    if zero_points == "plain" and bits != 4:
        zero_points = None  # ONNX Runtime has them for four bits only.
    blocks = -(-depth // block)
    weights = [Constant(codes(columns, blocks, block * bits // 8)), Constant(scales(columns * blocks))]
    zeros = {"packed": codes(columns * -(-blocks * bits // 8)), "plain": floats(columns, blocks) + 8}.get(zero_points)
    rest = [None if zeros is None else Constant(zeros), None, Constant(floats(columns))]
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    model, _ = single("com.microsoft.MatMulNBits", floats(1, 1, depth), *weights, *rest, **options)
    assert_agrees(model, *({"x0": floats(*rows, depth)} for rows in [(1, 1), (1, 3), (2, 20), (1, 2)]))


@each("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    weights = [Constant(codes(200)), Constant(scales(7))]
    ms("MatMulBnb4", floats(3, 40), *weights, K=40, N=10, block_size=64, quant_type=quant_type)


@each("bits", [4, 8])
def test_gather_block_quantized_bytes(bits):
    table, indices = Constant(codes(9, 48 * bits // 8)), i64([[0, 8], [-1, 3]])
    ms("GatherBlockQuantized", table, indices, Constant(scales(9, 3)), bits=bits, block_size=16)
    zeros = Constant(codes(9, -(-3 * bits // 8)))
    ms("GatherBlockQuantized", table, indices, Constant(scales(9, 3)), zeros, bits=bits, block_size=16)


@each("gather_axis, quantize_axis", [(0, 1), (1, 0), (1, 1)])
def test_gather_block_quantized_nibbles(gather_axis, quantize_axis):
    shape = [2 if axis == quantize_axis else 20 for axis in range(2)]
    table, zeros = (Constant(integers(-8, 8, *sizes).astype(int4)) for sizes in ([20, 20], shape))
    options = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    ms("GatherBlockQuantized", table, i64([[0, 19], [-2, 3]]), Constant(scales(*shape)), zeros, **options)


def test_dynamically_quantized_products():
    weights, zeros = Constant(codes(16, 5, dtype=np.int8)), Constant(codes(5, dtype=np.int8))
    ms("DynamicQuantizeMatMul", floats(2, 3, 16), weights, Constant(scales(5)), zeros, floats(5))
    ms("MatMulIntegerToFloat", codes(3, 16), weights, f32(0.02), scales(5), np.uint8(100), zeros, floats(5))


def test_dynamically_quantized_lstm():
    weights = [Constant(codes(2, rows, 32, dtype=np.int8)) for rows in (6, 8)]
    parameters = [Constant(scales(2, 32) / 4), Constant(np.zeros((2, 32), np.int8))] * 2
    options = {"hidden_size": 8, "direction": "bidirectional", "outputs": 3, "share": 0.02}
    ms("DynamicQuantizeLSTM", floats(5, 2, 6), *weights, floats(2, 64), *[None] * 4, *parameters, **options)


def test_statically_quantized_operators():
    """To one step, as the order of rounding is not specified."""

    def operand(*shape):
        return [codes(*shape), Constant(f32(0.02)), Constant(np.uint8(130))]

    result, step = [Constant(f32(0.03)), Constant(np.uint8(120))], {"steps": 1}
    ms("QLinearAdd", *operand(2, 8), *operand(8), *result, **step)
    ms("QLinearMul", *operand(2, 8), *operand(8), *result, **step)
    ms("QLinearSigmoid", *operand(2, 8), *result, **step)
    ms("QLinearLeakyRelu", *operand(2, 8), *result, alpha=0.2, **step)
    model, feeds = single("com.microsoft.QLinearSoftmax", *operand(2, 8), Constant(f32(1 / 256)), Constant(np.uint8(0)))
    model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    assert_agrees(model, feeds, steps=1)
    ms("QLinearGlobalAveragePool", *operand(2, 3, 4, 5), *result, channels_last=1, **step)
    ms("QLinearAveragePool", *operand(2, 3, 4, 5), *result, kernel_shape=[2, 2], **step)
    ms("QLinearConcat", *result, *operand(2, 3), *operand(2, 4), axis=1, **step)
    ms("QLinearWhere", floats(2, 8) > 0, *operand(2, 8), *operand(2, 8), *result, **step)
    weights = [Constant(codes(5, 8, dtype=np.int8)), Constant(scales(5)), Constant(np.zeros(5, np.int8))]
    bias = Constant(integers(-999, 999, 5, dtype=np.int32))
    ms("QGemm", *operand(3, 8), *weights, bias, *result, transB=1, **step)
    ms("QGemm", *operand(3, 8), *weights, bias, transB=1)


@each(
    "activation, parameters",
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [0.0, 2.0]),
        ("HardSigmoid", [0.2, 0.5]),
    ],
)
def test_fused_conv(activation, parameters):
    inputs = floats(1, 2, 4, 4), Constant(floats(3, 2, 3, 3)), Constant(floats(3)), floats(1, 3, 2, 2)
    ms("FusedConv", *inputs, activation=activation, activation_params=parameters)
