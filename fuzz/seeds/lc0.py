"""The smallest networks that have each kind of body and head."""

from seeding import keep  # isort: skip

import gzip
from itertools import product

import numpy as np
from onnx import helper

from builders import model_of
from lc0_transformer import SIGNATURE
from wire import encode


def layer(count):
    return {1: -0.1, 2: 0.2, 3: bytes(range(1, 3)) * count}


def dense(field, inputs, outputs):
    return {field: layer(inputs * outputs), field + 1: layer(outputs)}


def norm(field, width=2):
    return {field: layer(width), field + 1: layer(width)}


def convolution(inputs, outputs, side):
    return dense(1, inputs * side**2, outputs) | norm(3, outputs) | norm(5, outputs)


FEED = dense(1, 2, 3) | dense(3, 3, 2)
SMOLGEN = {1: layer(2)} | dense(2, 64, 1) | norm(4, 1) | dense(6, 1, 1) | norm(8, 1)
ATTENTION = dense(1, 2, 2) | dense(3, 2, 2) | dense(5, 2, 2) | dense(7, 2, 2)
ENCODER = {1: ATTENTION, 4: FEED} | norm(2) | norm(5)
BLOCK = {1: convolution(2, 2, 3), 2: convolution(2, 2, 3), 3: dense(1, 2, 1) | dense(3, 1, 4)}
TRANSFORMER = {27: [ENCODER], 28: 1, 33: layer(128), 34: layer(128)} | dense(29, 2, 1) | dense(31, 2, 1)
BODIES = [
    ({3: 4}, {1: convolution(112, 2, 3), 2: [BLOCK], 6: convolution(2, 1, 1), 12: convolution(2, 1, 1)}),
    ({3: 6}, TRANSFORMER | dense(25, 176, 2)),
    ({3: 6}, TRANSFORMER | dense(25, 176, 2) | {27: [ENCODER | {1: ATTENTION | {9: SMOLGEN}}], 35: layer(4096)}),
    ({3: 7, 10: 2}, TRANSFORMER | dense(37, 768, 64) | dense(25, 113, 2) | norm(39) | {41: FEED} | norm(42)),
]
POLICIES = [
    ({4: 1}, {3: convolution(2, 1, 1)} | dense(4, 64, 3)),
    ({4: 2}, {11: convolution(2, 1, 3), 3: convolution(1, 73, 3)}),
    ({4: 3}, dense(4, 2, 2) | dense(17, 2, 2) | dense(19, 2, 2) | {21: [ENCODER], 22: layer(8), 24: 2}),
    ({4: 3}, {45: dense(1, 2, 2) | {3: dense(3, 2, 2) | dense(5, 2, 2) | {7: layer(8)}}}),
]
SCALARS = dense(7, 64, 2) | dense(9, 2, 3) | dense(13, 64, 2) | dense(15, 2, 1)


def embedded():
    nodes = [helper.make_node("Flatten", ["x"], ["all"])]
    nodes += [helper.make_node("Slice", ["all", "zero", end, "one"], [f"y{end}"]) for end in ("moves", "one")]
    bounds = {"zero": np.int64([0]), "one": np.int64([1]), "moves": np.int64([1858])}
    model = model_of(nodes, {"x": ("float32", None)}, dict.fromkeys(["ymoves", "yone"], ("float32", None)), bounds)
    return SIGNATURE + encode({11: {1: model.SerializeToString(), 3: "x", 4: "yone", 6: "ymoves"}})


networks = [
    SIGNATURE + encode({2: "licence", 3: {2: 30}, 4: {2: {5: 2, 6: 1} | body | policy}, 10: layers | head | SCALARS})
    for (body, layers), (policy, head) in product(BODIES, POLICIES)
]
keep([*networks, embedded(), *map(gzip.compress, networks[-2:])])
