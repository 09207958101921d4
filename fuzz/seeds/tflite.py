"""The one-operator models of Corten's tests, and a few with subgraphs, variables, metadata and custom options."""

from seeding import keep  # isort: skip

import flatbuffers
import numpy as np
from armnn_files import table as plain_table
from flatbuffer_models import Graph, Node, Tensor, given, options, schema, serialize, table
from flatbuffers import flexbuffers
from operator_cases import CASES, real
from small_graphs import accumulator, loop, single, vector

VOLUME = flexbuffers.Dumps({"ksize": [1, 2, 1, 1, 1], "strides": [1, 2, 1, 1, 1], "padding": "VALID"})
CROP = flexbuffers.Dumps({"right_rotation_idx": 1, "subset_idxs": [0, 2], "output_width": 3, "output_height": 2})
WINDOW, IMAGE, MATRIX = np.int32([1, 2, 2, 2, 2]).tobytes(), real(1, 4, 4, 2), real(1, 4, 4)
CUSTOM = [
    Node("MaxPool3D", [real(1, 4, 2, 2, 3)], options=VOLUME),
    Node("AveragePool3D", [real(1, 4, 2, 2, 3)], options=VOLUME),
    Node("MaxPoolingWithArgmax2D", [IMAGE], [Tensor(), Tensor()], WINDOW),
    Node("MaxUnpooling2D", [IMAGE, IMAGE], options=WINDOW),
    Node("Landmarks2TransformMatrix", [real(1, 4, 3)], options=CROP),
    Node("TransformLandmarks", [real(1, 4, 3), MATRIX]),
    Node("TransformTensorBilinear", [IMAGE, MATRIX], options=CROP),
]


def with_metadata(content):
    model, builder = schema.ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    unit = (np.int8(1), (np.float32([127.5]), np.float32([127.5])))
    builder.Finish(plain_table(builder, (None, None, None, [(None, None, [(None, None, None, None, [unit])])])))
    model.metadata = [table("Metadata", name="TFLITE_METADATA", buffer=len(model.buffers))]
    model.buffers.append(table("Buffer", data=np.frombuffer(builder.Output(), np.uint8)))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def opened(node):
    for tensor in Graph([node]).inputs:
        tensor.fields = tensor.fields | {"shapeSignature": [-1, *tensor.shape[1:]][: len(tensor.shape)]}
    return node


branch = single("IF", given([True]), vector(), settings=options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
keep([loop(1), accumulator(), with_metadata(loop(2))])
keep([serialize(branch, single("NEG", vector()), single("SQUARE", vector()))])
nodes = [*CUSTOM, *(case.node for case in CASES)]
keep(serialize(Graph([node])) for node in nodes)
keep(serialize(Graph([opened(node)])) for node in nodes[::3])
