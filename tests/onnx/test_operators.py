"""Standard operators in forms that the node tests leave out, against ONNX Runtime or NumPy."""

import itertools

import numpy as np
import pytest
from oracles import BACKENDS, Constant, assert_agrees, check, f32, floats, i32, i64, integers, load, parsed, run, single

import corten
from builders import assert_close


def each(name, *values):
    return pytest.mark.parametrize(name, values, ids=str)


@each("seed", *range(60))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.integers(1, 4))
    kernel, strides, dilations = (rng.integers(1, most, rank) for most in (5, 4, 3))
    options = {"strides": strides.tolist(), "dilations": dilations.tolist(), "group": groups}
    options["output_padding"] = rng.integers(0, strides).tolist()
    options["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    weights, bias = Constant(floats(2 * groups, 3, *kernel)), Constant(floats(3 * groups))
    model, feeds = single("ConvTranspose", floats(2, 2 * groups, *[5] * rank), weights, bias, **options)
    assert_agrees(model, feeds, {"x0": floats(1, 2 * groups, *[6] * rank)}, {"x0": floats(3, 2 * groups, *[7] * rank)})


@each("auto_pad", "SAME_UPPER", "SAME_LOWER", "VALID")
@each("stride", 1, 2, 3)
def test_automatic_padding_follows_the_size(auto_pad, stride):
    options = {"auto_pad": auto_pad, "strides": [stride, stride]}
    for operator, inputs in [("Conv", 1), ("ConvTranspose", 1), ("MaxPool", 0), ("AveragePool", 0)]:
        weights = [Constant(floats(2, 2, 4, 3))] * inputs
        model, _ = single(operator, floats(1, 2, 6, 6), *weights, kernel_shape=[4, 3], **options)
        assert_agrees(model, *({"x0": floats(1, 2, size, 15 - size)} for size in range(5, 11)))


@each("options", {}, {"ceil_mode": 1}, {"ceil_mode": 1, "pads": [1, 0, 1, 2]}, {"pads": [2, 1, 0, 1]})
def test_pools(options):
    variants = [("AveragePool", {"count_include_pad": 1}), ("AveragePool", {}), ("LpPool", {"p": 3})]
    variants += [("MaxPool", {"outputs": 2}), ("MaxPool", {"outputs": 2, "storage_order": 1})]
    for operator, own in variants:
        model, _ = single(operator, floats(2, 3, 6, 6), kernel_shape=[3, 3], strides=[2, 3], **options, **own)
        assert_agrees(model, *({"x0": floats(2, 3, size, size + 1)} for size in range(4, 9)))


@each("mode", "nearest", "linear", "cubic")
@each("alignment", "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
def test_resize(mode, alignment):
    options = {"mode": mode, "coordinate_transformation_mode": alignment}
    calls = [{"x0": floats(1, 2, height, width)} for height, width in [(5, 7), (10, 4), (9, 11)]]
    for scales in [[2, 3], [0.5, 0.75], [1.7, 0.7]]:
        model, _ = single("Resize", calls[0]["x0"], None, Constant(f32([1, 1, *scales])), **options)
        assert_agrees(model, *calls)
    check("Resize", floats(1, 2, 5, 7), None, None, Constant(i64([1, 2, 11, 3])), **options)


@each("mode", "nearest", "linear")
def test_resize_in_old_opsets(mode):
    check("Upsample", floats(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    check("Upsample", floats(1, 2, 3, 4), f32([1, 1, 2, 3]), mode=mode, opset=9)
    check("Resize", floats(1, 2, 7, 9), f32([1, 1, 0.6, 1.5]), mode=mode, opset=10)


def test_attributes_that_later_became_inputs():
    x = floats(3, 1, 5)
    check("Slice", x, starts=[1, -3], ends=[100, -1], axes=[0, 2], opset=9)
    check("Pad", x, pads=[0, 1, 2, 1, 0, 0], value=1.5, opset=10)
    check("Clip", x, min=-0.5, opset=10)
    check("TopK", x, k=2, outputs=2, opset=9)
    check("Split", x, split=[1, 4], axis=-1, outputs=2, opset=11)
    check("Squeeze", x, axes=[1], opset=11)
    check("Unsqueeze", x, axes=[-1, 0], opset=11)
    check("ReduceSum", x, axes=[0], keepdims=0, opset=11)
    check("Dropout", x, ratio=0.5, opset=7)


@each("operator", "Softmax", "LogSoftmax", "Hardmax")
@each("opset", 11, 13)
def test_rows_changed_meaning_in_opset_13(operator, opset):
    check(operator, floats(2, 3, 4), opset=opset)
    check(operator, floats(2, 3, 4), axis=1, opset=opset)


def test_norms_in_old_opsets():
    check("BatchNormalization", floats(2, 3, 4), *(np.abs(floats(3, 4)) for _ in range(4)), spatial=0, opset=7)
    x, scale, bias = floats(2, 6, 5), floats(2), floats(2)
    want = run(*single("GroupNormalization", x, scale.repeat(3), bias.repeat(3), num_groups=2))
    assert_close(run(*single("GroupNormalization", x, scale, bias, num_groups=2, opset=18)), want)


@each("direction", "forward", "reverse", "bidirectional")
@each(
    "operator, options",
    ("LSTM", {}),
    ("LSTM", {"clip": 0.5}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {"activations": ["HardSigmoid", "Relu", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("RNN", {}),
)
def test_recurrent_layers(operator, options, direction):
    sides, gates, width = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[operator], 19
    options = {name: value * sides if isinstance(value, list) else value for name, value in options.items()}
    shapes = [(gates * width, 5), (gates * width, width), (2 * gates * width,)]
    weights = [Constant(floats(sides, *shape) / 4) for shape in shapes]
    memory = [floats(sides, 3, width), Constant(floats(sides, 3 * width))] if operator == "LSTM" else []
    options |= {"hidden_size": width, "direction": direction, "outputs": 2 + bool(memory)}
    check(operator, floats(6, 3, 5), *weights, i32([6, 2, 4]), floats(sides, 3, width), *memory, **options)
    model, feeds = single(operator, floats(6, 3, 5), *weights, **options)
    assert_agrees(model, feeds, {"x0": floats(40, 2, 5)}, {"x0": floats(1, 1, 5)})


@each(
    "equation, shapes",
    ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
    ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
    ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
    ("iij,j->i", [(3, 3, 4), (4,)]),
    ("i,j->ji", [(3,), (4,)]),
    ("ab,cb->", [(2, 3), (4, 3)]),
    ("Ba", [(2, 3)]),
    ("ij,ij->i", [(2, 1), (2, 3)]),
)
def test_einsum(equation, shapes):
    operands = [floats(*shape) for shape in shapes]
    assert_close(run(*single("Einsum", *operands, equation=equation)), [np.asarray(np.einsum(equation, *operands))])


@each("length", 1, 7, 400, 1024, 1000, 1031, 2 * 1031)
@each("inverse", 0, 1)
def test_dft_of_any_length(length, inverse):
    x = floats(2, length, 2)
    want = (np.fft.ifft if inverse else np.fft.fft)(x.astype(np.float64).view(np.complex128), axis=1)
    assert_close(run(*single("DFT", x, inverse=inverse)), [want.view(np.float64).astype(np.float32)])


def test_stft():
    model, feeds = single("STFT", floats(2, 100, 1), Constant(i64(5)), Constant(floats(20)), Constant(i64(20)))
    assert_agrees(model, feeds, {"x0": floats(1, 333, 1)})


def test_real_coefficients_of_an_stft_lie_on_the_upper_side():
    [spectra] = run(*single("STFT", f32([[[-1]] * 8 + [[0]] * 8]), Constant(i64(8)), None, Constant(i64(8))))
    assert 0 < spectra[0, :, [0, 4], 1].min() <= spectra[0, :, [0, 4], 1].max() < 1e-30


@each("mode", "nearest", "linear", "cubic")
def test_grid_sample(mode):
    for padding, corners in itertools.product(["zeros", "border", "reflection"], [0, 1]):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        check("GridSample", floats(2, 3, 5, 6), floats(2, 4, 7, 2) * 1.5, share=1e-4, **options)


@each("mode", "avg", "max")
@each("samples", 0, 2)
def test_roi_align(mode, samples):
    regions = f32([[0, 0, 9, 9], [2.5, 1, 30, 8.2], [-4, 3, 5, 3.5], [7, 7, 7, 7]])
    options = {"mode": mode, "sampling_ratio": samples, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    for opset in [10, 16]:
        check("RoiAlign", floats(2, 3, 8, 9), regions, i64([0, 1, 1, 0]), opset=opset, **options)
    check("RoiAlign", floats(2, 3, 8, 9), regions[:0], i64([]), **options)


def test_max_roi_pool():
    regions = f32([[0, 0, 0, 9, 9], [1, 2.5, 1, 30, 8.2], [1, 40, 40, 50, 50]])
    check("MaxRoiPool", floats(2, 3, 8, 9), regions, pooled_shape=[2, 3], spatial_scale=0.5)


def test_non_max_suppression():
    limits = [Constant(i64([7])), Constant(f32([0.3])), Constant(f32([0.2]))]
    model, _ = single("NonMaxSuppression", floats(2, 40, 4), floats(2, 3, 40), *limits)
    assert_agrees(model, *({"x0": floats(2, count, 4), "x1": floats(2, 3, count)} for count in [40, 3, 1, 25]))


def test_sizes_that_depend_on_data():
    calls = [{"x0": integers(0, most, rows, 3)} for most, rows in [(3, 6), (1, 4), (2, 9), (9, 1), (2, 5)]]
    for operator, options in [
        ("NonZero", {}),
        ("Unique", {"outputs": 4}),
        ("Unique", {"outputs": 4, "sorted": 0}),
        ("Unique", {"outputs": 4, "axis": 0}),
    ]:
        assert_agrees(single(operator, calls[0]["x0"], **options)[0], *calls)


def test_determinant_needs_pivoting():
    matrices = floats(3, 5, 5)
    matrices[0, 0, 0], matrices[1, :, 2] = 0, 0
    check("Det", matrices)


@each("operator", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
@each("index", 3, -4)
def test_an_index_outside_its_axis_is_an_error(operator, index):
    indices, options = i64([[0, index]]), {} if "ND" in operator else {"axis": 1}
    updates = {"ScatterElements": [floats(1, 2)], "ScatterND": [floats(1)]}.get(operator, [])
    for backend in BACKENDS:
        with pytest.raises(corten.InputError, match=f"index {index} is outside an axis of size 3"):
            run(*single(operator, floats(4, 3), indices, *updates, **options), backend)


def test_random_numbers_have_their_distribution():
    like = np.zeros(200_000, np.float32)
    [normal] = run(*single("RandomNormalLike", like, mean=1.0, scale=2.0, seed=1.0))
    [uniform] = run(*single("RandomUniformLike", like, low=-1.0, high=3.0, seed=2.0))
    [classes] = run(*single("Multinomial", np.log(f32([[0.2, 0.5, 0.3]])), sample_size=200_000, seed=3.0))
    kept, mask = run(*single("Dropout", like + 1, f32(0.25), np.array(True), outputs=2, seed=4))
    found = [normal.mean(), normal.std(), np.corrcoef(normal[1:], normal[:-1])[0, 1], uniform.mean(), uniform.min()]
    found += [*np.bincount(classes[0]) / classes.size, kept.mean(), mask.mean()]
    np.testing.assert_allclose(found, [1, 2, 0, 1, -1, 0.2, 0.5, 0.3, 1, 0.75], atol=0.02)


def test_a_seed_repeats_from_load_to_load_but_not_from_call_to_call():
    def draws(backend="cpu", **options):
        model = load(single("RandomUniform", shape=[8], **options)[0], backend)
        return [model.run({})["y0"].tolist() for _ in range(2)]

    assert draws(seed=1.0) == draws("reference", seed=1.0)
    assert draws(seed=1.0)[0] != draws(seed=1.0)[1]
    assert draws() != draws()


def test_no_indices_into_an_open_size():
    check("GatherElements", floats(2, 3), integers(0, 1, 2, 0), axis=1)
    check("TopK", floats(0, 4), Constant(i64([2])), outputs=2)


def test_indices_that_repeat_along_rows():
    model = parsed("""
        g (float[B, N, C] x, int64[B, K, 1] i) => (float[B, K, C] picked, float[B, N, C] summed) {
            ones = Constant <value_ints = [1, 1]> ()
            channels = Shape <start = 2> (x)
            shape = Concat <axis = 0> (ones, channels)
            wide = Expand (i, shape)
            picked = GatherElements <axis = 1> (x, wide)
            summed = ScatterElements <axis = 1, reduction = "add"> (x, wide, picked)
        }""")
    assert_agrees(model, *({"x": floats(b, 5, c), "i": integers(-5, 5, b, 3, 1)} for b, c in [(2, 4), (1, 1), (3, 7)]))
