"""Small files that ask for endless time or memory are refused, in a process that has little of either."""

import gzip
import json
import re
import sys
import zlib

import armnn_files
import flatbuffers
import numpy as np
import pytest
from armnn_files import ints
from flatbuffer_models import Graph, Node, Tensor, constant, given, one, options, serialize, table
from flatbuffers import flexbuffers
from small_graphs import single, vector
from test_paddle_files import COMPARE, LOOP, operator, pdmodel

import capped
from lc0_transformer import SIGNATURE
from wire import encode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")

MANY = 100_000
LONG = "n" * MANY
NEG = (np.int8(59),)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Takes a model's bytes, or a function that writes one into a folder."""

    def of(model):
        folder = tmp_path_factory.mktemp("model")
        if callable(model):
            return run(model(folder))
        (folder / "model").write_bytes(model)
        return run(folder / "model")

    with capped.process() as run:
        yield of


def flatbuffer(root, identifier=None):
    builder = flatbuffers.Builder()
    builder.Finish(armnn_files.table(builder, root), identifier)
    return bytes(builder.Output())


def tflite(tensors, nodes=(), outputs=(0,), code=NEG, buffers=(), subgraphs=1, metadata=None):
    graph = (tensors, ints(), ints(*outputs), list(nodes))
    return flatbuffer((3, [code], [graph] * subgraphs, None, [(), *buffers], None, metadata), b"TFL3")


def sparse(*shape):
    rows = table("DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=1)
    rows.arraySegments, rows.arrayIndices = (table("Int32Vector", values=values) for values in ([0, 1], [0]))
    sparsity = table(
        "SparsityParameters", traversalOrder=[0, 1], dimMetadata=[rows, table("DimensionMetadata", denseSize=1)]
    )
    tensor = constant([1], "float32", fields={"sparsity": sparsity})
    tensor.shape = shape
    return Node("DENSIFY", [tensor])


def shared_options():
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.Key("first")
        builder.TypedVectorFromElements(np.zeros(MANY, np.uint8).tolist())
        for key in range(5000):
            builder.Key(str(key))
            builder.ReuseValue(builder._stack[1])
    return serialize(Graph([Node("MaxPool3D", [vector()], options=bytes(builder.Finish()))]))


def endless_while():
    x, settings = vector(), options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    return serialize(single("WHILE", x, settings=settings), Graph([], [x], [one(True, "bool")]), Graph([], [x], [x]))


def armnn(layers, inputs=(0,)):
    return flatbuffer((layers, ints(*inputs), ints(0)))


def armnn_input(name="x", shape=(1,), slots=1):
    return np.int8(armnn_files.INPUT), (((0, name, 0, [], [(0, (ints(*shape), np.int8(1)))] * slots), 0),)


def gzip_bomb():
    zeros = zlib.compress(bytes(1 << 24), wbits=31)
    return gzip.compress(SIGNATURE) + zeros * 129


def pir(ops):
    blocks = {"regions": [{"blocks": [{"ops": ops}]}]}
    return json.dumps({"base_code": {"version": 4}, "program": blocks}).encode()


def pir_op(name, operands, result, **more):
    return {"#": name, "I": [{"%": value} for value in operands], "O": [{"%": result}], **more}


def pir_port(name, shape):
    return pir_op(name, [1], 1) | {"O": [{"%": 1, "TT": {"D": [{"#": "0.t_f32"}, shape]}}]}


def pir_model(*ops, shape=(1,)):
    return pir([pir_port("1.data", shape), *ops, pir_port("1.fetch", [1])])


def pir_attribute(data):
    relu = pir_op("1.relu", [1], 2, A=[{"N": "unused", "AT": {"D": "data"}}])
    return pir_model(relu).replace(b'"data"', data)


def nested_ifs(depth):
    return [pir_op("1.if", [1], 2, regions=[{"blocks": [{"ops": nested_ifs(depth - 1)}]}])] if depth else []


def paddle(*blocks):
    return lambda folder: pdmodel(folder, *blocks)


def sub_block(number):
    return LOOP | {4: [{1: "sub_block", 12: number}]}


ALWAYS = operator("fill_constant", {}, {"Out": "again"}, {1: "dtype", 3: 0}, {1: "value", 4: 1.0})
SCALAR, BLOCK = (ints(), np.int8(0), 0, "x"), (np.zeros(1 << 16, np.uint8),)
REPEATS, OPERATORS = "repeat each other", "limit of 1048576 operators"
REFUSED = {
    "tflite: subgraphs that are one": (lambda: tflite([SCALAR] * 3000, subgraphs=MANY), REPEATS),
    "tflite: tensors that share a name": (lambda: tflite([(ints(), None, 0, LONG)] * MANY), REPEATS),
    "tflite: nodes that share their inputs": (lambda: tflite([SCALAR], [(0, ints(*[0] * MANY))] * MANY), REPEATS),
    "tflite: nodes named after one tensor": (
        lambda: tflite([(ints(), None, 0, LONG)], [(0, None, ints(0))] * MANY),
        REPEATS,
    ),
    "tflite: outputs that are one tensor": (lambda: tflite([(ints(), None, 0, LONG)], outputs=[0] * MANY), REPEATS),
    "tflite: one unknown operator": (lambda: tflite([SCALAR], [(0,)] * MANY, code=(np.int8(32), LONG)), REPEATS),
    "tflite: one buffer in many shapes": (
        lambda: tflite([(ints(size), None, 1) for size in range(1, 999)], buffers=[BLOCK]),
        REPEATS,
    ),
    "tflite: metadata that share a buffer": (
        lambda: tflite([SCALAR], buffers=[BLOCK], metadata=[("m", 1)] * MANY),
        REPEATS,
    ),
    "tflite: options that share a value": (shared_options, "options are damaged"),
    "tflite: nodes": (lambda: tflite([SCALAR], [(0,)] * (2**20 + 1)), OPERATORS),
    "tflite: rank": (lambda: tflite([(ints(*[1] * 65),)]), "64 axes"),
    "tflite: a sparse tensor": (lambda: serialize(Graph([sparse(1 << 15, 1 << 15)])), "sparse data"),
    "tflite: sparse tensors": (
        lambda: serialize(Graph([sparse(1 << 14, 1 << 14) for _ in range(9)])),
        "sparse data|allocate|bytes of memory",
    ),
    "tflite: an endless loop": (endless_while, OPERATORS),
    "tflite: a subgraph that calls itself": (
        lambda: serialize(single("STABLEHLO_COMPOSITE", vector(), settings=options("StableHLOComposite"))),
        "64 levels",
    ),
    "tflite: a huge constant": (
        lambda: serialize(Graph([Node("RANGE", [one(0), one(2**31 - 1), one(1)], [Tensor("int32")])])),
        "computed constants",
    ),
    "tflite: a huge resize": (
        lambda: serialize(
            single("RESIZE_NEAREST_NEIGHBOR", given([[[[1]]]], "float32"), constant([2**30, 1], "int32"))
        ),
        "resized axis",
    ),
    "armnn: layers that are one": (lambda: armnn([armnn_input()] * MANY), "two layers have the number 0"),
    "armnn: results that share a name": (lambda: armnn([armnn_input(LONG, slots=MANY)]), REPEATS),
    "armnn: inputs that are one layer": (lambda: armnn([armnn_input(LONG)], [0] * MANY), REPEATS),
    "armnn: rank": (lambda: armnn([armnn_input(shape=[1] * 65)]), "64 axes"),
    "lc0: a gzip bomb": (gzip_bomb, "compressed or sparse data"),
    "lc0: empty encoders": (
        lambda: gzip.compress(SIGNATURE + encode({10: encode({27: b""}) * 5_000_000})),
        "Lc0 network",
    ),
    "lc0: empty encoders in a head": (
        lambda: SIGNATURE + encode({10: {45: {3: encode({8: b""}) * 999_999}}}),
        "Lc0 network",
    ),
    "paddle: empty attributes": (lambda: paddle([encode({4: b""}) * 10_000_000]), r"in a \.pdmodel"),
    "paddle: nested blocks": (lambda: paddle(*([sub_block(at + 1)] for at in range(99)), []), "64 levels"),
    "paddle: an endless loop": (lambda: paddle([ALWAYS, LOOP], []), OPERATORS),
    "paddle: a loop on data": (lambda: paddle([*COMPARE, LOOP], [*COMPARE]), OPERATORS),
    "pir: nested blocks": (lambda: pir_model(*nested_ifs(40)), "nests its JSON"),
    "pir: nested attributes": (lambda: pir_attribute(b"[" * MANY + b"]" * MANY), "nests an attribute"),
    "pir: bytes": (lambda: pir_model() + b" " * (1 << 26), "JSON graph"),
    "pir: rank": (lambda: pir_model(shape=[1] * 65), "64 axes"),
    "pir: a list that doubles": (
        lambda: pir_model(*(pir_op("0.combine", [at, at], at + 1) for at in range(1, 60))),
        OPERATORS,
    ),
    "pir: a list of all rows": (lambda: pir_model(pir_op("1.unbind", [1], 2), shape=[1 << 39]), "used as sizes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name, outcome):
    make, cause = REFUSED[name]
    verdict, message = outcome(make())
    assert verdict == "refused" and re.search(cause, message), message


def test_tensors_may_share_a_buffer(outcome):
    """As converters write equal constants."""
    assert outcome(tflite([(ints(1 << 14), None, 1)] * MANY, buffers=[BLOCK]))[0] == "ran"


def test_small_json_objects_take_little_memory(outcome):
    """As a tree of maps, these would not fit."""
    assert outcome(pir_attribute(b"[" + b'{"D":0},' * 4_000_000 + b"0]"))[0] == "ran"
