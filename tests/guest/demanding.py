"""Small models whose inputs decide whether they take microseconds or hours, bytes or terabytes."""

import numpy as np
from flatbuffer_models import Graph, Node, Tensor, constant, given, one, options, serialize
from oracles import f32, i64, parsed

from builders import normal


def onnx(text):
    return parsed(text).SerializeToString()


def ones(*shape):
    return np.ones(shape, np.float32)


COUNTDOWN = onnx("""
    g (float x) => (float y) <bool go = {1}, float one = {1}> {
        y = Loop ("", go, x) <body = b (int64 i, bool going, float now) => (bool more, float next) {
            next = Sub (now, one)
            more = Greater (next, one)
        }>
    }""")

ATTENTION = onnx("""
    g (float[B, 1, N, 8] x) => (float[B, 1, N, 8] y) {
        keys = Transpose <perm = [0, 1, 3, 2]> (x)
        scores = MatMul (x, keys)
        weights = Softmax (scores)
        y = MatMul (weights, x)
    }""")

CONVOLUTION = onnx("g (float[1, 1, N] x, float[1, 1, 30000] w) => (float[1, 1, M] y) { y = Conv (x, w) }")

BOXES = onnx("""
    g (float[1, N, 4] boxes, float[1, 1, N] scores) => (int64[M, 3] y) <int64 most = {9000000}, float overlap = {0.5}> {
        y = NonMaxSuppression (boxes, scores, most, overlap)
    }""")

RECURRENCE = onnx("""
    g (float[T, 1, 1] x) => (float[1, 1, 3000] y) <int64[3] given = {1, 3000, 1}, int64[3] kept = {1, 3000, 3000}> {
        w = ConstantOfShape (given)
        r = ConstantOfShape (kept)
        "", y = RNN <hidden_size = 3000> (x, w, r)
    }""")


def apart(count):
    boxes = np.arange(count, dtype=np.float32)[:, None] * 2 + f32([0, 0, 1, 1])
    return {"boxes": boxes[None], "scores": ones(1, 1, count)}


# Each model with a way to make quick inputs, and slow ones.
SLOW = {
    "a loop": (COUNTDOWN, lambda slow: {"x": f32(np.inf if slow else 4)}),
    "one step": (ATTENTION, lambda slow: {"x": normal(1, 1, 500_000 if slow else 9, 8)}),
    "a batch": (ATTENTION, lambda slow: {"x": normal(2, 1, 400_000 if slow else 9, 8)}),
    "a convolution": (CONVOLUTION, lambda slow: {"x": ones(1, 1, 9**7 * 3 if slow else 30009), "w": ones(1, 1, 30000)}),
    "boxes": (BOXES, lambda slow: apart(1_000_000 if slow else 9)),
    "a recurrence": (RECURRENCE, lambda slow: {"x": ones(30_000 if slow else 2, 1, 1)}),
}

# As it loads, it folds nearly as much as one plan may, which takes many seconds.
SINES = "".join(f"m{step + 1} = Sin (m{step})\n" for step in range(100))
FOLDING = onnx(f"""
    g (double x) => (double y) <double start = {{1}}, double end = {{4000000}}> {{
        m0 = Range (start, end, start)
        {SINES}
        total = ReduceSum <keepdims = 0> (m100)
        y = Add (x, total)
    }}""")


def stateful_loop():
    """Adds its second input to a variable, and then counts from its first up to zero."""
    handle, old, new = Tensor("resource"), Tensor(shape=(1,)), Tensor(shape=(1,))
    opened = Node("VAR_HANDLE", [], [handle], options("VarHandle", sharedName="total"))
    start, x, end = given([0], "int32"), given([1], "float32"), Tensor("int32", (1,))
    nodes = [
        Node("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=3)),
        opened,
        Node("READ_VARIABLE", [handle], [old]),
        Node("ADD", [old, x], [new]),
        Node("ASSIGN_VARIABLE", [handle, new], []),
        Node("WHILE", [start], [end], options("While", condSubgraphIndex=1, bodySubgraphIndex=2)),
    ]
    condition = Graph([Node("LESS", [given([0], "int32"), one(0)], [Tensor("bool", (1,))])])
    body = Graph([Node("ADD", [given([0], "int32"), one(1)], [Tensor("int32", (1,))])])
    first = Graph([opened, Node("ASSIGN_VARIABLE", [handle, constant([0], "float32")], [])])
    return serialize(Graph(nodes, [start, x], [new, end]), condition, body, first)


def add_one(model, rounds, **stops):
    """Runs `stateful_loop`, and returns the total."""
    return model.run({"t0": np.int32([-rounds]), "t1": ones(1)}, **stops)[model.outputs[0].name].item()


def sized(body, result="float[R, C] y"):
    return onnx(f"g (int64[2] size, float[1, 1] x) => ({result}) {{ {body} }}")


# Each needs memory in proportion to the product of `size`.
LARGE = {
    "a result": sized("y = Expand (x, size)"),
    "a temporary": sized(
        "wide = Expand (x, size)  shares = Softmax (wide)  y = ReduceMax (shares)", result="float[1, 1] y"
    ),
    "a resize": sized('y = Resize <mode = "cubic"> (x, "", "", size)'),
    "a sort": sized("wide = Expand (x, size)  k = Shape <start = 1> (wide)  top, y = TopK (wide, k)", "int64[R, C] y"),
}


def of_size(*size):
    return {"size": i64(size), "x": ones(1, 1)}


def of_weights(rows, columns):
    """A product with weights that the file does not hold."""
    return onnx(f"""
        g (float[N, {rows}] x) => (float[N, {columns}] y) <int64[2] shape = {{{rows}, {columns}}}> {{
            w = ConstantOfShape <value = float[1] {{0.1}}> (shape)
            y = MatMul (x, w)
        }}""")
