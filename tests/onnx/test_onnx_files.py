"""What the parser takes, and what it says about the rest."""

import contextlib
import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from oracles import Constant, f32, floats, i64, load, model_of, parsed, run, single

import corten

each = pytest.mark.parametrize


def test_one_error_lists_all_that_is_lacking():
    model = parsed("""
        g (bool c, float[1] x, string[1] words) => (float[1] y, float[1] b, float[1] z) {
            a = Unheard (x)
            b = com.microsoft.Attention <do_rotary = 1> (x)
            z = Cast <to = 14> (x)
            y = If (c) <
                then_branch = t () => (float[1] p) { p = local.Hidden (a) },
                else_branch = e () => (float[1] x) {}
            >
        }""")
    with pytest.raises(corten.UnsupportedError) as caught:
        load(model)
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "operator Unheard",
        "operator com.microsoft.Attention with do_rotary",
        "operator local.Hidden",
        "tensors of complex numbers",
        "tensors of strings",
    ]


@each(
    "content, what",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", "HTML"),
        (b'{"error": "not found"}', "JSON"),
        (b"Entry not found", "plain text"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (pickle.dumps({}, protocol=2), "pickle"),
        (b"\x02" + bytes(7) + b"{}", "safetensors"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (bytes(100), "no format"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(content, what):
    with pytest.raises(corten.ModelError, match=what):
        corten.load(content)


def test_every_part_of_a_download_is_refused():
    whole = single("MatMul", floats(1, 8), Constant(floats(8, 8)))[0].SerializeToString()
    with pytest.raises(corten.ModelError, match="cut short"):
        corten.load(whole[: len(whole) // 2])
    for end in range(whole.index(b"y0", whole.index(b"y0") + 1)):
        with pytest.raises(corten.ModelError):
            corten.load(whole[:end])


def test_a_model_without_its_opsets_is_refused():
    model, _ = single("Softmax", floats(2, 2, 2))
    model.ClearField("opset_import")
    with pytest.raises(corten.ModelError, match="opset"):
        load(model)


NARROW = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn"]
NARROW += ["float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


@each("raw", [False, True])
@each("name", ["bool", "int8", "uint16", "int32", "uint32", "uint64", "float16", "bfloat16", "float64", *NARROW])
def test_weights_of_every_type(name, raw):
    want = f32([1, 0, 1, 1, 0, 0, 1]).astype(getattr(ml_dtypes, name, name))
    code = helper.np_dtype_to_tensor_dtype(want.dtype)
    tensor = numpy_helper.from_array(want) if raw else helper.make_tensor("", code, want.shape, want)
    [got] = run(*single("Constant", value=tensor))
    assert (got.dtype, got.tobytes()) == (want.dtype, want.tobytes())


@each("name", [name for name in NARROW if "float" in name])
def test_narrow_floats_round_as_ml_dtypes_does(name):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x, dtype = f32(halves[~np.isnan(halves)]), np.dtype(getattr(ml_dtypes, name))
    [got] = run(*single("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), saturate=0))
    np.testing.assert_array_equal(f32(got), f32(x.astype(dtype)))


@each("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    values, indices = numpy_helper.from_array(f32([7, 8]), "w"), numpy_helper.from_array(i64(indices))
    model = model_of([helper.make_node("Neg", ["w"], ["y"])], {}, ["y"])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    assert run(model, {})[0].tolist() == [[0, -7, 0], [0, 0, -8]]


@each(
    "operator, inputs",
    [
        ("com.microsoft.GatherBlockQuantized", [np.int8([[1]]), i64([0]), f32([[1]]), np.int8(0)]),
        ("DeformConv", [f32([[1]]), f32([[1]]), f32([[]])]),
    ],
)
def test_an_input_of_too_low_a_rank_is_refused(operator, inputs):
    with pytest.raises(corten.Error, match="do not fit"):
        run(*single(operator, *inputs))


def test_an_error_names_its_node():
    model = parsed("g (float[2, 3] x) => (float[2, 3] y) { [mixer] y = MatMul (x, x) }")
    with pytest.raises(corten.ModelError, match="MatMul mixer: cannot multiply"):
        load(model)


def test_nodes_may_come_in_any_order_and_dead_ones_are_ignored():
    model = parsed("g (float[1] x) => (float[1] y) { y = Neg (b)  b = Add (a, a)  a = Relu (x)  dead = Unheard (x) }")
    assert run(model, {"x": f32([2])})[0] == -4


def test_damaged_files_never_crash():
    model, feeds = single("Conv", floats(1, 2, 5, 5), Constant(floats(2, 2, 3, 3)), pads=[1] * 4, strides=[2, 2])
    whole, rng = model.SerializeToString(), np.random.default_rng(0)
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        with contextlib.suppress(corten.ModelError, corten.UnsupportedError, corten.InputError, corten.FileError):
            corten.load(damaged).run(feeds)


def test_an_attribute_without_a_name_stands_for_no_input():
    model, feeds = single("SplitToSequence", floats(3))
    model.graph.node[0].attribute.add(name="", type="INTS")
    model.graph.node.append(helper.make_node("SequenceLength", ["y0"], ["count"]))
    model.graph.output[0].name = "count"
    assert run(model, feeds) == [3]
