"""Branches, loops, sequences, optionals and local functions, with one loaded model serving different calls."""

import numpy as np
import pytest
from oracles import assert_agrees, f32, floats, i64, load, parsed, single

import corten
from builders import assert_close
from corten import onnx_backend


def test_branches_may_differ_in_shape_and_read_outer_values():
    model = parsed("""
        g (float[N] x) => (float[M] y) {
            total = ReduceSum <keepdims = 0> (x)
            zero = Constant <value_float = 0.0> ()
            positive = Greater (total, zero)
            y = If (positive) <
                then_branch = a () => (float[M] z) { z = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[M] z) { z = Mul (x, total) }
            >
        }""")
    assert_agrees(model, *({"x": floats(size)} for size in [3, 3, 3, 5, 1, 4, 4, 2]))


COUNTDOWN = """
    g (int64 most, float[N] x) => (float[N] last, float[T, N] all) {
        go = Constant <value = bool {1}> ()
        last, all = Loop (most, go, x) <
            body = b (int64 i, bool going, float[N] now) => (bool more, float[N] next, float[3] seen) {
                one = Constant <value_float = 1.0> ()
                next = Sub (now, one)
                seen = Mul (next, x)
                peak = ReduceMax <keepdims = 0> (next)
                more = Greater (peak, one)
            }
        >
    }"""


def test_a_loop_ends_by_its_condition_or_its_count():
    limits = [(9, 4), (9, 7), (3, 7), (0, 2), (2**63 - 1, 5), (9, 4), *((40, top) for top in range(25))]
    assert_agrees(parsed(COUNTDOWN), *({"most": i64(most), "x": f32([top, 1, 2])} for most, top in limits))


def test_a_long_loop_is_lowered():
    results = load(parsed(COUNTDOWN)).run({"most": i64(10**6), "x": f32([2001, 1, 2])})
    assert results["all"].shape == (2000, 3)
    assert results["last"].tolist() == [1, -1999, -1998]


def test_a_loop_builds_a_sequence_of_growing_tensors():
    model = parsed("""
        g (int64 count, float[N] x) => (seq(float[M]) all, float[T] joined) {
            none = SequenceEmpty ()
            longest, all = Loop (count, "", x, none) <
                body = b (int64 i, bool go, float[M] v, seq(float[M]) s) => (bool on, float[L] w, seq(float[M]) t) {
                    on = Identity (go)
                    w = Concat <axis = 0> (v, x)
                    t = SequenceInsert (s, w)
                }
            >
            shorter = SequenceErase (all)
            joined = ConcatFromSequence <axis = 0> (shorter)
        }""")
    assert_agrees(model, *({"count": i64(count), "x": floats(size)} for count, size in [(3, 2), (2, 4), (3, 5)]))


def test_scan_axes_and_directions():
    model = parsed("""
        g (float[A] first, float[A, T] x) => (float[A] last, float[A, T] sums) {
            last, sums = Scan (first, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
                body = b (float[A] sum, float[A] now) => (float[A] next, float[A] out) {
                    next = Add (sum, now)
                    out = Neg (next)
                }
            >
        }""")
    assert_agrees(model, *({"first": floats(3), "x": floats(3, steps)} for steps in [4, 1, 6]))


def test_sequences_and_optionals_as_inputs():
    model = load(
        parsed("""
        g (seq(float[N]) s, optional(float[2]) o) => (int64 count, bool has, optional(float[2]) same) {
            count = SequenceLength (s)
            has = OptionalHasElement (o)
            same = Identity (o)
        }""")
    )
    assert model.run({"s": [floats(2), floats(5)]}) == {"count": 2, "has": False, "same": None}
    assert model.run({"s": [], "o": None}) == {"count": 0, "has": False, "same": None}
    assert model.run({"s": [floats(1)], "o": f32([1, 2])})["same"].tolist() == [1, 2]
    with pytest.raises(corten.InputError, match="expected sequence of float32"):
        model.run({"s": floats(2)})


def test_functions_nest_and_take_attributes():
    model = parsed("""
        g (float[N] x) => (float[N] y, float[N] z) {
            y = local.twice <slope = 0.5> (x)
            z = local.leaky (x)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        twice <slope> (a) => (c) {
            b = local.leaky <slope: float = @slope> (a)
            c = local.leaky <slope: float = @slope> (b)
        }
        <domain: "local", opset_import: ["": 21]>
        leaky <slope: float = 0.1> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""")
    assert_close(load(model).run({"x": f32([-4, 4])}).values(), [f32([-1, 4]), f32([-0.4, 4])])


def test_a_function_that_calls_itself_is_refused():
    model = parsed("""
        g (float[N] x) => (float[N] y) { y = local.f (x) }
        <domain: "local", opset_import: ["local": 1]>
        f (a) => (b) { b = local.f (a) }""")
    with pytest.raises(corten.ModelError, match="64 levels"):
        load(model)


def test_the_rank_may_change_from_call_to_call():
    model, _ = single("Neg", floats(2))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_agrees(model, *({"x0": floats(*shape)} for shape in [(2, 3, 4, 5), (3,), (4, 2), (2, 2, 2, 2)]))


def test_the_backend_api():
    model, _ = single("Sub", f32([1]), f32([1]))
    assert onnx_backend.supports_device("CPU")
    assert onnx_backend.run_model(model, [f32([5]), f32([3])])["y0"] == 2
    assert onnx_backend.run_node(model.graph.node[0], [i64(5), i64(3)])[0] == np.int64(2)
    assert not onnx_backend.is_compatible(single("Unheard", f32([1]))[0])
