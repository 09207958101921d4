"""LiteRT with the delegate, and a model that it has to split."""

from ai_edge_litert.interpreter import Interpreter, load_delegate
from flatbuffer_models import BUILTIN, Graph, Node, Tensor, constant, options, serialize
from operator_cases import real

import corten

WHOLE = {"disable-tflite-runtime-fallback": "true"}


def delegated(content, settings=None, kernels=BUILTIN):
    delegate = load_delegate(corten.delegate_path(), settings)
    return Interpreter(model_content=content, experimental_delegates=[delegate], experimental_op_resolver_type=kernels)


def dense_layers(middle=None):
    """Two layers with float16 weights, and between them an operator of the caller's choice."""
    nodes, x = [], real(2, 4)
    for name in ["FULLY_CONNECTED", middle, "FULLY_CONNECTED"]:
        if name == "FULLY_CONNECTED":
            weights = Tensor(shape=(4, 4))
            nodes.insert(0, Node("DEQUANTIZE", [constant(real(4, 4).data, "float16")], [weights]))
            nodes.append(Node(name, [x, weights, None], [x := Tensor(shape=(2, 4))], options("FullyConnected")))
        elif name:
            nodes.append(Node(name, [x], [Tensor("int32", (2, 4))], options("Bucketize", boundaries=[-1.0, 0.0, 1.0])))
            nodes.append(Node("CAST", nodes[-1].outputs, [x := Tensor(shape=(2, 4))]))
    return serialize(Graph(nodes))
