"""Rules of ONNX's specification that its node tests leave out."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from oracles import Constant, assert_agrees, check, f32, floats, i32, i64, load, parsed, run, single

import corten

each = pytest.mark.parametrize


@each("versions", [(11, 13), (13, 11)])
def test_of_two_versions_of_a_domain_the_higher_counts(versions):
    model, feeds = single("Softmax", np.zeros((1, 2, 2), np.float32), opset=versions[0])
    model.opset_import.append(helper.make_opsetid("ai.onnx", versions[1]))
    assert (run(model, feeds)[0] == 0.5).all()


@each("nodes", ["t = Neg (x)  y = Abs (t)  t = Relu (x)", "x = Neg (x)  y = Abs (x)"])
def test_a_name_is_defined_once(nodes):
    with pytest.raises(corten.ModelError, match="is defined twice"):
        load(parsed(f"g (float[1] x) => (float[1] y) {{ {nodes} }}"))


def test_a_subgraph_may_use_a_name_that_its_graph_defines_later():
    model = parsed("""
        g (bool c, float[1] x) => (float[1] t) {
            y = If (c) <
                then_branch = a () => (float[1] t) { t = Neg (x) },
                else_branch = b () => (float[1] t) { t = Abs (x) }
            >
            t = Add (y, y)
        }""")
    assert run(model, {"c": np.array(True), "x": f32([3])})[0] == -6


def test_a_function_takes_no_more_than_it_declares():
    model = parsed("""
        g (float[N] x) => (float[N] y) { y = local.f (x, x) }
        <domain: "local", opset_import: ["": 21]>
        f (a) => (b) { b = Neg (a) }""")
    with pytest.raises(corten.ModelError, match="has only 1 inputs"):
        load(model)


def test_a_whole_number_serves_as_a_float():
    assert run(*single("LeakyRelu", f32([-3]), alpha=2))[0] == -6


@each(
    "operator, attributes, cause",
    [
        ("Softmax", {"axis": 0.5}, "axis has the wrong type"),
        ("LeakyRelu", {"alpha": "2"}, "alpha has the wrong type"),
        ("Gelu", {"approximate": "Tanh"}, 'no approximate "Tanh"'),
        ("DepthToSpace", {"blocksize": 2, "mode": "crd"}, 'no mode "crd"'),
        ("Split", {"axis": 1, "split": [2, 2], "opset": 11}, "not one for each output"),
    ],
)
def test_a_wrong_attribute_is_not_taken_for_its_default(operator, attributes, cause):
    with pytest.raises(corten.Error, match=cause):
        run(*single(operator, floats(1, 4, 2, 2), **attributes))


@each("opset, want", [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_a_negative_class_counts_from_the_end_since_opset_11(opset, want):
    assert run(*single("OneHot", i64(-1), Constant(i64(3)), Constant(f32([0, 1])), opset=opset))[0].tolist() == want


@each("opset, want", [(21, np.nan), (24, 240)])
def test_infinity_saturates_in_every_eight_bit_float_since_opset_24(opset, want):
    [got] = run(*single("Cast", f32([np.inf, -np.inf, 1e9]), to=TensorProto.FLOAT8E4M3FNUZ, opset=opset))
    assert got.dtype == ml_dtypes.float8_e4m3fnuz
    np.testing.assert_array_equal(f32(got), [want, -want, 240])


def test_an_exponent_keeps_its_own_precision():
    [got] = run(*single("Pow", np.float16([-1]), i32([2049])), "reference")
    assert got.tolist() == [-1]


def test_integers_shrink_by_a_fraction():
    check("Shrink", i32([-5, -1, 0, 2, 5]), bias=1.5, lambd=1.5)


@each("operator, want", [("Greater", [[False, True], [False, True]]), ("Pow", [[1, 2], [27, 64]])])
def test_old_operands_line_up_at_an_axis(operator, want):
    model = single(operator, f32([[1, 2], [3, 4]]), f32([1, 3]), broadcast=1, axis=0, opset=6)
    assert run(*model)[0].tolist() == want


def test_a_loop_without_a_condition_still_heeds_its_body():
    model = parsed("""
        g (int64 most, float x) => (float y) {
            y = Loop (most, "", x) <
                body = b (int64 i, bool go, float v) => (bool more, float w) { w = Add (v, v)  more = Not (go) }
            >
        }""")
    assert_agrees(model, {"most": i64(5), "x": f32(1)})
