#!/usr/bin/env python3
"""Lay out an Lc0 network for race.py, beside the same network in ONNX for the peers.

    lc0_zoo.py NETWORK.pb.gz DIR && race.py --dir DIR

It takes squeeze-and-excitation networks with a convolutional policy and a WDL head, such as Maia's.
Batch norms are folded into the convolutions, as in Lc0's own export.
"""

from __future__ import annotations

import argparse
import gzip
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from wire import Message, decode

DIRECTIONS = [(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)]
JUMPS = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]


def inner(message: Message, field: int) -> Message:
    return decode(message[field][0])


def floats(message: Message, field: int, absent: float = 0) -> NDArray[np.float32]:
    """A layer in 16 linear bits."""
    if field not in message:
        return np.array([absent], np.float32)
    layer = inner(message, field)
    along = np.frombuffer(layer[3][0], "<u2") / 65535
    return np.asarray(layer[1][0] * (1 - along) + layer[2][0] * along, np.float32)


def policy_positions() -> list[int]:
    """Where each move is in the policy's planes."""
    steps = [(x * far, y * far) for x, y in DIRECTIONS for far in range(1, 8)] + JUMPS
    offsets = [(a, (b % 8 - a % 8, b // 8 - a // 8)) for a in range(64) for b in range(64)]
    plain = [steps.index(offset) * 64 + a for a, offset in offsets if offset in steps]
    pushes = [(file, side) for file in range(8) for side in range(3) if 0 <= file + side - 1 < 8]
    return plain + [(64 + side * 3 + piece) * 64 + 48 + file for file, side in pushes for piece in (2, 0, 1)]


class Twin:
    """Builds the ONNX graph."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = name or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def constant(self, values: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.ascontiguousarray(values), f"w{len(self.weights)}"))
        return str(self.weights[-1].name)

    def convolve(self, x: str, block: Message, side: int = 3) -> str:
        scale = floats(block, 5, 1) / np.sqrt(floats(block, 4) + 1e-5) if 3 in block else floats(block, 5, 1)
        bias = (floats(block, 2) - floats(block, 3)) * scale + floats(block, 6)
        weights = floats(block, 1).reshape(len(bias), -1, side, side) * scale[:, None, None, None]
        return self.add("Conv", x, weights, bias, pads=[side // 2] * 4)

    def dense(self, x: str, message: Message, field: int) -> str:
        bias = floats(message, field + 1)
        return self.add("Add", self.add("MatMul", x, floats(message, field).reshape(len(bias), -1).T), bias)

    def residual(self, x: str, block: Message) -> str:
        y = self.convolve(self.add("Relu", self.convolve(x, inner(block, 1))), inner(block, 2))
        unit, means = inner(block, 3), self.add("ReduceMean", y, axes=[2, 3], keepdims=0)
        both = self.dense(self.add("Relu", self.dense(means, unit, 1)), unit, 3)
        both, halves = self.add("Unsqueeze", both, [2, 3]), [f"{y}gate", f"{y}shift"]
        self.nodes.append(helper.make_node("Split", [both], halves, axis=1))
        y = self.add("Add", self.add("Mul", y, self.add("Sigmoid", halves[0])), halves[1])
        return self.add("Relu", self.add("Add", y, x))


def to_onnx(network: bytes) -> bytes:
    weights, twin = inner(decode(network), 10), Twin()
    x = twin.add("Relu", twin.convolve("planes", inner(weights, 1)))
    for block in weights[2]:
        x = twin.residual(x, decode(block))
    policy = twin.convolve(twin.add("Relu", twin.convolve(x, inner(weights, 11))), inner(weights, 3))
    twin.add("Gather", twin.add("Flatten", policy), policy_positions(), axis=1, name="policy")
    value = twin.add("Flatten", twin.add("Relu", twin.convolve(x, inner(weights, 6), 1)))
    twin.add("Softmax", twin.dense(twin.add("Relu", twin.dense(value, weights, 7)), weights, 9), name="wdl")
    planes, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
        for name, shape in {"planes": [112, 8, 8], "policy": [1858], "wdl": [3]}.items()
    )
    graph = helper.make_graph(twin.nodes, "twin", [planes], outputs, twin.weights)
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network", type=Path)
    parser.add_argument("dir", type=Path)
    args = parser.parse_args()
    evaluator, games = import_module("corten.chess").Evaluator(args.network), ["startpos moves"]
    for game in games:
        if len(games) >= 256:
            break
        games += [f"{game} {move}" for move in list(evaluator.evaluate([game])[0].policy)[:2]]
    for batch in (1, 256):
        folder = args.dir / f"lc0_batch{batch}"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(args.network, folder / "model.gz")
        (folder / "twin.onnx").write_bytes(to_onnx(gzip.decompress(args.network.read_bytes())))
        np.savez(folder / "inputs.npz", planes=evaluator.planes(games[-batch:]))


if __name__ == "__main__":
    main()
