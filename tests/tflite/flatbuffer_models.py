"""Writes small TFLite files, and runs them in LiteRT."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

REFERENCE = OpResolverType.BUILTIN_REF
BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
XNNPACK = OpResolverType.AUTO


@dataclass(eq=False)
class Tensor:
    """An input if it has `data` and is not `constant`. Without `data`, an operator computes it."""

    dtype: str = "float32"
    shape: tuple = ()
    data: np.ndarray | None = None
    constant: bool = False
    scale: object = None
    zero: object = 0
    axis: int = 0
    fields: dict = field(default_factory=dict)


def given(data, dtype=None, **more):
    data = np.asarray(data, dtype)
    return Tensor(data.dtype.name, data.shape, data, **more)


def constant(data, dtype=None, **more):
    return given(data, dtype, constant=True, **more)


def ints(*values):
    return constant(values, "int32")


def one(value, dtype="int32"):
    return constant(value, dtype)


def variable(*shape, dtype="float32", **more):
    return Tensor(dtype, shape, fields={"isVariable": True}, **more)


def table(kind, **fields):
    result = getattr(schema, kind + "T")()
    for name, value in fields.items():
        assert hasattr(result, name), name
        setattr(result, name, value)
    return result


def options(kind, **fields):
    return table(kind + "Options", **fields)


@dataclass
class Node:
    """A builtin operator, or a custom one whose options are bytes."""

    name: str
    inputs: list
    outputs: list = field(default_factory=lambda: [Tensor()])
    options: object = None
    intermediates: tuple = ()


@dataclass
class Graph:
    nodes: list
    inputs: list | None = None
    outputs: list | None = None
    signature: str | None = None

    def __post_init__(self):
        if self.inputs is None:
            read = dict.fromkeys(tensor for node in self.nodes for tensor in node.inputs if tensor)
            self.inputs = [tensor for tensor in read if tensor.data is not None and not tensor.constant]
        if self.outputs is None:
            self.outputs = self.nodes[-1].outputs


def _tensor(model, tensor, name):
    result = table("Tensor", **{"name": name, "shape": list(tensor.shape)} | tensor.fields)
    result.type = getattr(schema.TensorType, tensor.dtype.upper())
    if tensor.constant:
        result.buffer = len(model.buffers)
        model.buffers.append(table("Buffer", data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scale = np.atleast_1d(np.float32(tensor.scale))
        zero = np.broadcast_to(np.int64(tensor.zero), scale.shape).copy()
        result.quantization = table("QuantizationParameters", scale=scale, zeroPoint=zero)
        result.quantization.quantizedDimension = tensor.axis
    return result


def _operator(model, node, position):
    code = getattr(schema.BuiltinOperator, node.name, schema.BuiltinOperator.CUSTOM)
    model.operatorCodes.append(table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)))
    model.operatorCodes[-1].version = 2 if node.name == "BROADCAST_TO" else 1
    result = table("Operator", opcodeIndex=len(model.operatorCodes) - 1)
    result.inputs, result.outputs = ([position(tensor) for tensor in side] for side in (node.inputs, node.outputs))
    result.intermediates = [position(tensor) for tensor in node.intermediates]
    kind = type(node.options).__name__.removesuffix("T")
    if code == schema.BuiltinOperator.CUSTOM:
        model.operatorCodes[-1].customCode = node.name
        result.customOptions = list(node.options or b"")
    elif hasattr(schema.BuiltinOptions2, kind):
        result.builtinOptions2, result.builtinOptions2Type = node.options, getattr(schema.BuiltinOptions2, kind)
    elif node.options:
        result.builtinOptions, result.builtinOptionsType = node.options, getattr(schema.BuiltinOptions, kind)
    return result


def _subgraph(model, graph):
    result, positions = table("SubGraph", tensors=[]), {None: -1}

    def position(tensor):
        if tensor not in positions:
            positions[tensor] = len(result.tensors)
            result.tensors.append(_tensor(model, tensor, f"t{len(result.tensors)}"))
        return positions[tensor]

    def aliases(prefix, indices):
        return [table("TensorMap", name=f"{prefix}{number}", tensorIndex=at) for number, at in enumerate(indices)]

    result.inputs = [position(tensor) for tensor in graph.inputs]
    result.operators = [_operator(model, node, position) for node in graph.nodes]
    result.outputs = [position(tensor) for tensor in graph.outputs]
    if graph.signature:
        signature = table("SignatureDef", signatureKey=graph.signature, subgraphIndex=len(model.subgraphs))
        signature.inputs, signature.outputs = aliases("x", result.inputs), aliases("y", result.outputs)
        model.signatureDefs.append(signature)
    return result


def serialize(*graphs):
    model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[], subgraphs=[], signatureDefs=[])
    for graph in graphs:
        model.subgraphs.append(_subgraph(model, graph))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(content, calls, kernels=REFERENCE):
    return invoke(Interpreter(model_content=content, experimental_op_resolver_type=kernels), calls)


def invoke(model, calls):
    """The outputs of each call, in which arrays are given in order. The state carries over."""
    for port, array in zip(model.get_input_details(), calls[0], strict=True):
        if tuple(port["shape"]) != array.shape:
            model.resize_tensor_input(port["index"], array.shape)
    model.allocate_tensors()
    results = []
    for arrays in calls:
        for port, array in zip(model.get_input_details(), arrays, strict=True):
            model.set_tensor(port["index"], array)
        model.invoke()
        results.append([as_real(model.get_tensor(port["index"])) for port in model.get_output_details()])
    return results


def as_real(array):
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


def run(model, arrays):
    return list(model.run({port.name: as_real(x) for port, x in zip(model.inputs, arrays, strict=True)}).values())
