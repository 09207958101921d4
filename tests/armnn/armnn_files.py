"""Writes one-layer networks, and runs networks in Arm NN."""

import os
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest

from builders import execute

TYPES = {"float32": 1, "int32": 3, "bool": 4, "uint8": 6, "int8": 8}
INPUT, OUTPUT, CONSTANT = 9, 11, 5
SCALE = 1 / 32
byte, real = np.int8, np.float32


@dataclass
class Case:
    """`fields` are the descriptor's, in order. Bytes stand for multiples of `SCALE`."""

    code: int
    inputs: list
    fields: list | None = None
    weights: list = field(default_factory=list)
    """The layer holds them in the old layout. In the new one, convolutions and dense layers take them as inputs."""
    results: list = field(default_factory=lambda: ["float32"])
    shapes: list | None = None
    """The results' shapes, if the layer needs to be told."""


def table(builder, fields):
    """A field is a number, a text, an array, a table as a tuple, or a list of tables, which may repeat."""

    def place(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value.ravel())
        if isinstance(value, list):
            written = {id(item): item for item in value}
            written = {key: table(builder, item) for key, item in written.items()}
            items = [written[id(item)] for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        return table(builder, value) if isinstance(value, tuple) else None

    offsets = [place(value) for value in fields]
    builder.StartObject(len(fields))
    for number, (value, offset) in enumerate(zip(fields, offsets, strict=True)):
        if offset is not None:
            builder.PrependUOffsetTRelativeSlot(number, offset, None)
        elif value is not None:
            kinds = {byte: "Int8", real: "Float32", int: "Int32", np.uint64: "Uint64"}
            getattr(builder, f"Prepend{kinds[type(value)]}Slot")(
                number, value.item() if hasattr(value, "item") else value, None
            )
    return builder.EndObject()


def ints(*values):
    return np.array(values, np.int32)


def info(dtype, shape, is_constant=False):
    scale = {"int8": SCALE, "uint8": SCALE, "int32": SCALE**2 if is_constant else 0}.get(str(dtype), 0)
    offset = 128 if dtype == "uint8" else 0
    return ints(*shape), byte(TYPES[str(dtype)]), real(scale), offset, None, None, 1, None, byte(is_constant)


def held(array):
    kind, data = (3, array.view(np.int32)) if array.itemsize == 4 else (1, array.view(np.int8))
    return info(array.dtype, array.shape, True), byte(kind), (data,)


def serialize(case, shapes=None, is_old=False, order=lambda layers: layers):
    layers, weights = [], case.weights

    def add(code, name, sources, infos, *rest):
        links = [(slot, np.uint64(layer + (own << 32))) for slot, (layer, own) in enumerate(sources)]
        base = (len(layers), name, 0, links, list(enumerate(infos)))
        layers.append((byte(code), ((base, len(layers)),) if code in (INPUT, OUTPUT) else (base, *rest)))
        return len(layers) - 1

    sources = [(add(INPUT, f"x{at}", [], [info(x.dtype, x.shape)]), 0) for at, x in enumerate(case.inputs)]
    if case.code == 7 and is_old:
        filters = weights[0][0].reshape(*weights[0].shape[1:3], case.inputs[0].shape[3 - 2 * int(case.fields[-1])], -1)
        weights = [np.ascontiguousarray(filters.transpose(3, 2, 0, 1)), *weights[1:]]
    if case.code in (6, 7, 8, 66, 71) and not is_old:
        sources += [(add(CONSTANT, "w", [], [info(w.dtype, w.shape, True)], held(w)), 0) for w in weights]
        weights = []
    infos = [
        info(*result) for result in zip(case.results, shapes or case.shapes or [()] * len(case.results), strict=True)
    ]
    descriptor = [] if case.fields is None else [tuple(case.fields)]
    layer = add(case.code, "layer", sources, infos, *descriptor, *map(held, weights))
    outputs = [add(OUTPUT, f"y{slot}", [(layer, slot)], []) for slot in range(len(infos))]
    builder, versions = flatbuffers.Builder(), None if is_old else (1, 1, 1)
    builder.Finish(table(builder, (order(layers), ints(*range(len(case.inputs))), ints(*outputs), versions)))
    return bytes(builder.Output())


def oracle(release, *arguments):
    variable = f"CORTEN_ARMNN_{release}"
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    execute(os.environ[variable], *arguments)


def answers(release, path, feeds, results, folder):
    """Arm NN's outputs, read in the types and shapes of Corten's `results`."""
    (folder / "inputs").write_bytes(b"".join(array.tobytes() for array in feeds.values()))
    oracle(release, "run", path, folder / "inputs", folder / "outputs", *feeds, "--", *results)
    with open(folder / "outputs", "rb") as file:
        arrays = [np.fromfile(file, like.dtype, like.size).reshape(like.shape) for like in results.values()]
        assert not file.read()
    return arrays
