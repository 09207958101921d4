"""Kinds of wrong result that other engines have shipped. Expected values follow from the specification."""

import numpy as np
import pytest
from onnx import helper
from oracles import BACKENDS, Constant, f32, floats, i64, load, model_of, parsed, peer, run, single

import corten
from builders import assert_close

each = pytest.mark.parametrize
pytestmark = each("backend", BACKENDS)


@each(
    "alignment, want",
    [("half_pixel", [0, 0.75, 2.25, 3]), ("asymmetric", [0, 1.5, 3, 3]), ("align_corners", [0, 1, 2, 3])],
)
def test_each_resize_alignment_has_its_own_result(backend, alignment, want):
    options = {"mode": "linear", "coordinate_transformation_mode": alignment}
    assert_close(run(*single("Resize", f32([0, 3]), None, f32([2]), **options), backend), [f32(want)])


@each("operator", ["MaxPool", "AveragePool"])
def test_no_window_starts_in_the_padding(backend, operator):
    options = {"kernel_shape": [3] * 3, "strides": [3] * 3, "pads": [1] * 6, "ceil_mode": 1}
    [got] = run(*single(operator, np.ones((1, 2, 3, 6, 5), np.float32), **options), backend)
    assert_close([got], [np.ones((1, 2, 2, 3, 2), np.float32)])
    [got] = run(*single(operator, f32([[[1, 2, 3, 4]]]), kernel_shape=[1], strides=[2], ceil_mode=1), backend)
    assert got.tolist() == [[[1, 3]]]


def test_conv_transpose_with_same_padding_keeps_the_size(backend):
    model = single("ConvTranspose", f32([[[[1, 2], [3, 4]]]]), np.ones((1, 1, 3, 3), np.float32), auto_pad="SAME_UPPER")
    assert run(*model, backend)[0].tolist() == [[[[10, 10], [10, 10]]]]


def test_dilated_conv_with_same_padding(backend):
    model = single("Conv", f32([[[1, 2, 3, 4, 5]]]), f32([[[1, 10, 100]]]), dilations=[2], auto_pad="SAME_UPPER")
    assert run(*model, backend)[0].tolist() == [[[310, 420, 531, 42, 53]]]


def test_conv_transpose_whose_taps_miss_the_input(backend):
    model = single("ConvTranspose", f32([[[2]]]), f32([[[1, 2, 3, 4, 5, 6, 7]]]), strides=[3], pads=[3, 2])
    assert run(*model, backend)[0].tolist() == [[[8, 10]]]


def test_reducing_and_suppressing_nothing(backend):
    none = floats(0, 4)
    assert run(*single("ReduceMax", none, i64([1]), keepdims=0), backend)[0].shape == (0,)
    assert run(*single("ReduceMax", none, i64([0]), keepdims=0), backend)[0].tolist() == [-np.inf] * 4
    for count in [0, 3]:
        limits = [i64([5]), f32([0.5]), f32([100])]
        [kept] = run(*single("NonMaxSuppression", floats(1, count, 4), floats(1, 2, count), *limits), backend)
        assert kept.shape == (0, 3)


@each("end", [-(2**63), -(2**63) + 1, -(2**31), -6])
def test_a_backward_slice_reaches_the_first_element(backend, end):
    for bounds in [[i64([value]) for value in (-1, end, 0, -1)], [Constant(i64([v])) for v in (2**63 - 1, end, 0, -1)]]:
        assert run(*single("Slice", i64(range(5)), *bounds), backend)[0].tolist() == [4, 3, 2, 1, 0]


def spelled_out_layer_norm(dtype, epsilon=1e-5):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        helper.make_node("Sub", ["x", "mean"], ["centered"]),
        helper.make_node("Pow", ["centered", "two"], ["squares"]),
        helper.make_node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        helper.make_node("Add", ["variance", "epsilon"], ["safe"]),
        helper.make_node("Sqrt", ["safe"], ["spread"]),
        helper.make_node("Div", ["centered", "spread"], ["normed"]),
        helper.make_node("Mul", ["normed", "two"], ["y"]),
    ]
    constants = {"two": np.array(2, dtype), "epsilon": np.array(epsilon, dtype)}
    return model_of(nodes, {"x": np.zeros((1, 1), dtype)}, ["y"], constants, opset=13)


def layer_norm(x):
    wide = x.astype(np.float64)
    return ((wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def test_a_layer_norm_with_a_scalar_scale(backend):
    x = floats(3, 40)
    assert_close(run(spelled_out_layer_norm(np.float32), {"x": x}, backend), [layer_norm(x) * 2])


def test_a_float16_norm_does_not_overflow(backend):
    x = (floats(3, 40) * 1000).astype(np.float16)
    assert_close(run(*single("LayerNormalization", x, np.ones(40, np.float16)), backend), [layer_norm(x)], 2e-3)
    if backend != "reference":  # which squares in float16, as the model says
        assert_close(run(spelled_out_layer_norm(np.float16), {"x": x}, backend), [layer_norm(x) * 2], 2e-3)


def test_float16_sums_are_kept_wide(backend):
    ones = np.ones((1, 5000), np.float16)
    assert run(*single("MatMul", ones, ones.T), backend)[0].item() == 5000
    assert run(*single("ReduceMean", ones * 100), backend)[0].item() == 100
    assert run(*single("AveragePool", ones[None] * 100, kernel_shape=[5000]), backend)[0].item() == 100


@each("precision", ["exact", "f16", "bf16"])
def test_a_mask_beyond_float16_masks(backend, precision):
    model = parsed("""
        g (float[2, 4] x, float[2, 4] mask) => (float[2, 4] y) {
            low = Constant <value_float = -1e12> ()
            penalty = Mul (mask, low)
            scores = Add (x, penalty)
            y = Softmax (scores)
        }""")
    feeds = {"x": np.zeros((2, 4), np.float32), "mask": f32([[0, 0, 1, 1], [1, 1, 1, 1]])}
    got = corten.load(model.SerializeToString(), backend, precision=precision).run(feeds)["y"]
    assert_close([got], [f32([[0.5, 0.5, 0, 0], [0.25] * 4])])


def test_a_fully_masked_row_attends_to_nothing(backend):
    q, k, v, mask = floats(1, 1, 2, 4), floats(1, 1, 3, 4), floats(1, 1, 3, 4), np.array([[0, 0, 0], [0, 1, 0]], bool)
    [got] = run(*single("Attention", q, k, v, mask, opset=23), backend)
    assert_close([got[0, 0]], [np.stack([np.zeros(4, np.float32), v[0, 0, 1]])])


def test_one_causal_query_without_a_past_sees_the_first_key(backend):
    q, k, v = floats(1, 1, 1, 4), floats(1, 1, 3, 4), floats(1, 1, 3, 4)
    assert_close(run(*single("Attention", q, k, v, is_causal=1, opset=23), backend), [v[:, :, :1]])


@each("dtype, tolerance", [(np.float32, 2e-5), (np.float16, 2e-3)])
@each("size", [13, 14, 15, 16])
def test_a_three_by_three_conv_with_leftover_tiles(backend, size, dtype, tolerance):
    x, weights = floats(1, 64, size, 17).astype(dtype), floats(64, 64, 3, 3).astype(dtype)
    wide, feeds = single("Conv", f32(x), Constant(f32(weights)), pads=[1] * 4)
    want = peer(wide).run(None, feeds)[0].astype(dtype)
    assert_close(run(*single("Conv", x, Constant(weights), pads=[1] * 4), backend), [want], tolerance)


def test_denormal_weights_do_no_harm(backend):
    x, weights = floats(1, 8, 6, 6), np.full((8, 8, 1, 1), 1e-40, np.float32)
    weights[:, 0] = 1
    assert_close(run(*single("Conv", x, Constant(weights)), backend), [x[:, :1].repeat(8, 1)])


def test_a_transposed_array_is_read_by_its_strides(backend):
    x = floats(1, 2, 2, 2).transpose(0, 3, 1, 2)
    assert_close(run(*single("Neg", x), backend), [-x])


def test_integer_sums_do_not_saturate(backend):
    x, weights = np.full((3, 64), 255, np.uint8), np.tile(np.array([127, -127], np.int8), (64, 8))
    [got] = run(*single("MatMulInteger", x, Constant(weights)), backend)
    np.testing.assert_array_equal(got, x.astype(np.int32) @ weights)


def test_quantising_rounds_halves_to_even(backend):
    x = f32([26.5, 27.5, -0.5, -1.5, 300, -300]) / 4
    [got] = run(*single("QuantizeLinear", x, Constant(f32(0.25)), Constant(np.int8(1))), backend)
    assert got.tolist() == [27, 29, 1, -1, 127, -128]


def test_version_numbers_and_declared_shapes_are_only_hints(backend):
    model = parsed("g (float[N] x) => (float[7, wrong] y) { y = Relu (x) }", opset=99)
    model.ir_version = 99
    assert load(model, backend).run({"x": f32([-1, 2])})["y"].tolist() == [0, 2]


def test_a_range_of_floats_that_no_integer_holds(backend):
    model, feeds = single("Range", *(Constant(np.float64(bound)) for bound in (1e30, 3.5e30, 1e30)))
    np.testing.assert_allclose(load(model, backend).run(feeds)["y0"], [1e30, 2e30, 3e30])
