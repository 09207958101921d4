#!/usr/bin/env python3
"""Measure how the time and memory of a model's start grow with its nodes and weights.

    scaling.py [SHAPE ...] [--scales 1 10 100]

Each shape of graph is generated with 1,000 operators, or 40 MB of weights, times each scale. A fresh process on one
thread loads it and runs it once. Prints the processor time that this took, and how far peak resident memory rose.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPERATORS = 1000
WIDTH = 16

START = """
import sys, time, numpy as np, corten

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))

x = np.ones((2, int(sys.argv[2])), np.float32)
memory, start = peak(), time.process_time()
model = corten.load(sys.argv[1], threads=1)
model.run({port.name: x for port in model.inputs})
print(time.process_time() - start, (peak() - memory) / 1024)
"""


class Graph:
    """Every input is `[rows, width]`, and each input has its own name for the open size."""

    def __init__(self) -> None:
        self.proto, self.rng, self.width = onnx.GraphProto(), np.random.default_rng(0), WIDTH

    def input(self) -> str:
        name = f"x{len(self.proto.input)}"
        self.proto.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [name, self.width]))
        return name

    def constant(self, array: Any) -> str:
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.proto.initializer)}"))
        return str(self.proto.initializer[-1].name)

    def weights(self, *shape: int) -> str:
        return self.constant(self.rng.random(shape, np.float32) / shape[0])

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.proto.node.append(helper.make_node(operator, inputs, [f"v{len(self.proto.node)}"], **attributes))
        return str(self.proto.node[-1].output[0])

    def linear(self, x: str) -> str:
        return self.node("MatMul", x, self.weights(self.width, self.width))

    def save(self, outputs: Sequence[str], path: Path) -> None:
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model = helper.make_model(self.proto, opset_imports=[helper.make_opsetid("", 21)])
        onnx.save(model, path, save_as_external_data=self.width > WIDTH, location="weights")


def layers(graph: Graph, count: int) -> list[str]:
    x = graph.input()
    for _ in range(count // 5):
        y = graph.node("Relu", graph.node("Add", graph.linear(x), graph.weights(WIDTH)))
        x = graph.node("Softmax", graph.node("Add", x, y))
    return [x]


def elementwise(graph: Graph, count: int) -> list[str]:
    x = graph.input()
    for _ in range(count // 2):
        x = graph.node("Tanh", graph.node("Add", x, graph.weights(WIDTH)))
    return [x]


def products(graph: Graph, count: int) -> list[str]:
    """All of the factors and biases fold into one product."""
    x = graph.linear(graph.input())
    for _ in range(count // 2):
        x = graph.node("Add", graph.node("Mul", x, graph.weights(WIDTH)), graph.weights(WIDTH))
    return [x]


def views(graph: Graph, count: int) -> list[str]:
    x, shape = graph.input(), graph.constant([2, WIDTH])
    for _ in range(count // 2):
        x = graph.node("Reshape", graph.node("Transpose", x), shape)
    return [x]


def fan_out(graph: Graph, count: int) -> list[str]:
    """All of the branches are alive at once."""
    x = graph.input()
    branches = [graph.node("Softmax", graph.linear(x)) for _ in range(count // 2)]
    return [graph.node("Sum", *branches)]


def concatenation(graph: Graph, count: int) -> list[str]:
    x = graph.input()
    return [graph.node("Concat", *(graph.linear(x) for _ in range(count)), axis=1)]


def appending(graph: Graph, count: int) -> list[str]:
    """Each concatenation lies inside the next."""
    x = whole = graph.input()
    for _ in range(count // 2):
        x = graph.node("Softmax", x)
        whole = graph.node("Concat", whole, x, axis=0)
    return [whole]


def inputs(graph: Graph, count: int) -> list[str]:
    return [graph.node("Sum", *(graph.node("Tanh", graph.input()) for _ in range(count)))]


def outputs(graph: Graph, count: int) -> list[str]:
    x = graph.input()
    return [graph.linear(x) for _ in range(count)]


def loop(graph: Graph, count: int) -> list[str]:
    """Its condition depends on data, so the plan pauses in each round."""
    body = onnx.parser.parse_graph("""
        body (int64 i, bool go, float[N, M] x) => (bool more, float[N, M] y, float[N, M] seen) {
            y = Softmax (x)
            seen = Neg (y)
            peak = ReduceMax <keepdims = 0> (y)
            more = Equal (peak, peak)
        }""")
    ports = [graph.constant(count // 4), graph.constant(True), graph.input()]
    graph.proto.node.append(helper.make_node("Loop", ports, ["last", "all"], body=body))
    return ["last", "all"]


def weights(graph: Graph, count: int) -> list[str]:
    graph.width = 1000
    x = graph.input()
    for _ in range(count // 100):
        x = graph.linear(x)
    return [x]


BUILDERS = [layers, elementwise, products, views, fan_out, concatenation, appending, inputs, outputs, loop, weights]
SHAPES: dict[str, Callable[[Graph, int], list[str]]] = {build.__name__: build for build in BUILDERS}


def measure(shape: str, scale: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        graph, path = Graph(), Path(folder, "model.onnx")
        graph.save(SHAPES[shape](graph, OPERATORS * scale), path)
        printed = subprocess.check_output([sys.executable, "-c", START, path, str(graph.width)])
    seconds, megabytes = map(float, printed.split())
    return f"{seconds * 1000:,.0f} ms, {megabytes:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    args = parser.parse_args()
    for shape in args.shapes or SHAPES:
        print("|", " | ".join([shape, *(measure(shape, scale) for scale in args.scales)]), "|", flush=True)


if __name__ == "__main__":
    main()
