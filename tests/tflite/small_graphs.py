"""Small TFLite graphs with loops and state, which several front ends are tested on."""

from flatbuffer_models import Graph, Node, Tensor, constant, given, one, options, serialize


def vector():
    return given([1, 2, 3], "float32")


def counter():
    return given([0], "int32")


def single(name, *inputs, output=None, settings=None):
    return Graph([Node(name, list(inputs), [output or Tensor(shape=(3,))], settings)])


def loop(step):
    """Doubles a vector while a counter is below 4."""
    settings = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    main = Graph([Node("WHILE", [counter(), vector()], [Tensor("int32", (1,)), Tensor(shape=(3,))], settings)])
    count, x, truth = counter(), vector(), Tensor("bool", (1,))
    condition = Graph([Node("LESS", [count, one(4)], [truth])], [count, x])
    nodes = [Node("ADD", [count, one(step)], [Tensor("int32", (1,))]), Node("ADD", [x, x], [Tensor(shape=(3,))])]
    return serialize(main, condition, Graph(nodes, outputs=[node.outputs[0] for node in nodes]))


def accumulator():
    """The signature `add` keeps a running sum that starts at 10, and `peek` scales it."""

    def opening():
        handle = Tensor("resource")
        return handle, Node("VAR_HANDLE", [], [handle], options("VarHandle", sharedName="total"))

    def reading(operator):
        (handle, opened), old, new = opening(), Tensor(shape=(3,)), Tensor(shape=(3,))
        once = Node("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=2))
        return (
            handle,
            new,
            [once, opened, Node("READ_VARIABLE", [handle], [old]), Node(operator, [old, vector()], [new])],
        )

    handle, total, nodes = reading("ADD")
    add = Graph([*nodes, Node("ASSIGN_VARIABLE", [handle, total], [])], outputs=[total], signature="add")
    handle, opened = opening()
    start = Graph([opened, Node("ASSIGN_VARIABLE", [handle, constant([10, 10, 10], "float32")], [])])
    return serialize(add, Graph(reading("MUL")[2], signature="peek"), start)
