"""Small files that ask for too much are refused, and long ones are not, in a process with little memory and time."""

import re
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from oracles import Constant, f32, floats, i64, model_of, parsed, single

import capped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


@pytest.fixture
def outcome(tmp_path):
    def of(model, backend="cpu", calls=({},), gibibytes=3):
        (tmp_path / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        with capped.process(gibibytes, seconds=60) as run:
            return run(tmp_path / "model.onnx", backend, calls)

    return of


def assert_refused(outcome, cause):
    verdict, message = outcome
    assert verdict == "refused" and re.search(cause, message), message


def total(outcome):
    verdict, results = outcome
    assert verdict == "ran", results
    return results["y"].sum()


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(" ") if inputs else [], [output], **attributes)


def graph_of(nodes, output):
    return helper.make_graph(nodes, "inner", [], [onnx.ValueInfoProto(name=output)])


def function(name, nodes, attributes=()):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, attributes)


def calling(functions, **attributes):
    call = node(functions[-1].name, "x", "y", domain="local", **attributes)
    return model_of([call], {"x": f32([1])}, ["y"], functions=functions)


def doubling(levels, leaf):
    """Each function calls the one before it twice."""
    twice = [
        function(f"f{at + 1}", [node(f"f{at}", "a", "t", domain="local"), node(f"f{at}", "t", "b", domain="local")])
        for at in range(levels)
    ]
    return calling([function("f0", [leaf]), *twice])


def nested_branches(depth):
    """Python's protobuf refuses such nesting too, so the messages are wrapped by hand."""

    def field(number, content):
        length = bytes([len(content) >> shift & 127 | (128 if shift < 28 else 0) for shift in range(0, 35, 7)])
        return bytes([number << 3 | 2]) + length + content

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return b"\x08\x0a" + field(7, graph)


def wrapped_subgraph(levels):
    """Each function wraps the subgraph that it is given in three branches, and hands it on."""

    def given(call, name):
        call.attribute.append(helper.make_attribute_ref(name, onnx.AttributeProto.GRAPH, ref_attr_name="body"))
        return call

    wrapped = given(node("If", "a", "r"), "then_branch")
    for _ in range(2):
        wrapped = node("If", "a", "r", then_branch=graph_of([wrapped], "r"))
    body = graph_of([wrapped], "r")
    outer = [function(f"f{at + 1}", [node(f"f{at}", "a", "b", domain="local", body=body)]) for at in range(levels)]
    innermost = function("f0", [given(node("If", "a", "b"), "then_branch")])
    return calling([innermost, *outer], body=graph_of([], "x"))


def huge(operator, *shape, dtype="float", others="", attributes=""):
    """An operator on a repeated input, which takes no memory until something needs all of it."""
    return parsed(f"""
        g ({dtype} x) => (float y) {{
            shape = Constant <value_ints = {list(shape)}> ()
            all = Expand (x, shape)
            y = {operator} {attributes} (all{others})
        }}""")


def sparse(*shape):
    values, indices = numpy_helper.from_array(f32([7]), "w"), numpy_helper.from_array(i64([0]))
    model = model_of([node("Neg", "w", "y")], {}, ["y"])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, shape))
    return model


def endless(body):
    return parsed(f"""
        g (float x) => (float y) {{
            on = Constant <value = bool {{1}}> ()
            y = Loop ("", on, x) <body = b (int64 i, bool go, float v) => (bool more, float w) {{ {body} }}>
        }}""")


def constants(*values):
    return [Constant(np.asarray(value)) for value in values]


LINEAR = '<q_num_heads = 1, kv_num_heads = 1, update_rule = "linear">'
REFUSED = {
    "nested messages": (lambda: nested_branches(5000), "nests its messages over 100 deep"),
    "nested functions": (lambda: doubling(100, node("Neg", "a", "b")), "64 levels"),
    "a subgraph that is handed on": (lambda: wrapped_subgraph(40), "64 levels"),
    "empty messages": (lambda: b"\x08\x0a" + b"\x42\x00" * 9_000_000, "names and messages"),
    "inlined operators": (lambda: doubling(60, node("Neg", "a", "b")), "1048576 operators"),
    "inlined bytes": (lambda: doubling(16, node("Neg", "a", "b", name="n" * 100_000)), "bytes of inlined functions"),
    "a sparse tensor": (lambda: sparse(2**19, 2**19), "bytes of compressed or sparse data"),
    "unrolled operators": (lambda: endless("more = Identity (go)  w = Identity (v)"), "1048576 operators"),
    "a chain of primitives": (lambda: huge("Det", 2**19, 2**19), "primitives in one graph"),
    "the same primitive": (
        lambda: huge("LinearAttention", 0, 2**38, 1, others=", all, all", attributes=LINEAR),
        "steps to build one graph",
    ),
    "a long shape": (lambda: huge("ConstantOfShape", 2**30, dtype="int64"), "used as sizes"),
    "a long sequence": (lambda: huge("SplitToSequence", 2**30), "used as sizes"),
    "rank": (lambda: huge("Neg", *[1] * 65), "64 axes"),
    "the rank of an input": (lambda: parsed(f"g (float{[1] * 65} x) => (float y) {{ y = Neg (x) }}"), "64 axes"),
    "elements": (lambda: huge("Neg", 2**32, 2**32), "elements in one tensor"),
    "the elements of an input": (
        lambda: parsed(f"g (float{[2**62, 4]} x) => (float y) {{ y = ReduceSum (x) }}"),
        "elements in one tensor",
    ),
    "an empty weight": (lambda: sparse(0, 2**62, 2**62), "elements in one tensor"),
    "a result": (lambda: huge("Neg", 2**38), "bytes of memory"),
    "padding": (lambda: single("Pad", floats(4), *constants([2**63 - 1] * 2))[0], "out of range"),
    "a window": (
        lambda: single("MaxPool", floats(1, 1, 1, 1), kernel_shape=[2**29] * 2, pads=[2**28] * 4)[0],
        "positions in one window",
    ),
    "a resized axis": (lambda: single("Resize", floats(2), None, None, *constants([2**30]))[0], "a resized axis"),
    "the taps of a resize": (
        lambda: single("Resize", floats(2), None, None, *constants([2**26]), mode="cubic")[0],
        "bytes of memory",
    ),
    "a folded constant": (lambda: single("Range", *constants(0, 2**36, 1))[0], "bytes of computed constants"),
    "a table": (
        lambda: single("MelWeightMatrix", *constants(2**16, 2**17, 8000, f32(0), f32(4000)))[0],
        "bytes of computed constants",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_past_a_limit_is_refused(outcome, name):
    model, cause = REFUSED[name]
    # With less memory, so many primitives are refused for the room that planning them would take.
    assert_refused(outcome(model(), gibibytes=8 if "primitives in one graph" in cause else 3), cause)


def test_a_loop_on_data_that_never_ends_is_refused(outcome):
    model = endless("w = Abs (v)  more = Equal (w, v)")
    assert_refused(outcome(model, "reference"), "reads from data")


def test_a_reference_loop_without_room_is_an_error(outcome):
    model = huge("Softmax", 2**14, 2**14, dtype="float16")
    assert_refused(outcome(model, "reference"), "cannot allocate|bytes of memory")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sizes_of_a_later_call_cannot_overflow(outcome, backend):
    model = parsed("""
        g (float x, int64[2] shape) => (float y) {
            all = Expand (x, shape)
            flat = Flatten <axis = 0> (all)
            y = ReduceSum (flat)
        }""")
    small, large = ({"x": f32(3), "shape": i64([size, size])} for size in [3, 2**32])
    assert total(outcome(model, backend, [small])) == 27
    assert_refused(outcome(model, backend, [small, large]), "elements in one tensor")


ONES = {"x": np.ones((2, 2), np.float32)}


def chain(steps, count, first="x", last=None, weights=None):
    """Applies `steps(source, target)` again and again."""
    names = [first, *(f"v{at}" for at in range(count))]
    nodes = [own for at in range(count) for own in steps(names[at], names[at + 1])]
    nodes += last(names[-1]) if last else [node("Identity", names[-1], "y")]
    return model_of(nodes, ONES, ["y"], weights)


def shuffled(source, target):
    return [node("Reshape", f"{source} shape", target + "r"), node("Transpose", target + "r", target)]


def test_a_long_run_of_views_needs_no_stack(outcome):
    model = chain(shuffled, 5000, weights={"shape": i64([3, 5])})
    for axis, size in enumerate([3, 5]):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = size
    assert total(outcome(model, calls=[{"x": np.ones((3, 5), np.float32)}])) == 15


def test_concatenations_inside_each_other_need_no_stack(outcome):
    model = chain(lambda a, b: [node("Concat", f"{a} x", b, axis=0)], 3000)
    assert total(outcome(model, calls=[ONES])) == 12004


def test_a_long_chain_of_constants_is_folded_in_little_memory(outcome):
    def last(name):
        return [node("ReduceSum", name, "sum"), node("Mul", "sum x", "y")]

    model = chain(lambda a, b: [node("Neg", a, b)], 5000, "w", last, {"w": np.ones(5000, np.float32)})
    assert total(outcome(model, calls=[ONES])) == 20000


def test_formulas_of_sizes_stay_short(outcome):
    """The size less one is one, which stays so however often it is squared."""

    def last(name):
        return [node("Expand", f"x {name}", "y")]

    model = chain(lambda a, b: [node("Mul", f"{a} {a}", b)], 100, "less", last, {"one": i64(1)})
    model.graph.node.extend([node("Shape", "x", "shape"), node("Sub", "shape one", "less")])
    assert total(outcome(model, calls=[ONES])) == 4


def test_sampling_in_many_dimensions_needs_no_stack(outcome):
    image, grid = np.ones([1] * 14, np.float32), np.zeros([1] * 13 + [12], np.float32)
    model, feeds = single("GridSample", image, Constant(grid))
    assert outcome(model, "reference", [feeds])[0] == "ran"
