"""Small ONNX models, and ways to call the command and other programs, for the front ends' tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/shapes"
COMMAND = [sys.executable, "-m", "corten"]


def model_of(nodes, inputs, outputs, constants=None):
    """`inputs` and `outputs` map each name to a type and a shape."""

    def declare(ports):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in ports.items()
        ]

    weights = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), weights)
    return helper.make_model(graph, producer_name="builders", opset_imports=[helper.make_opsetid("", 21)])


def echo(dtype="float32", shape=None, name="x"):
    """y = x"""
    return model_of([helper.make_node("Identity", [name], ["y"])], {name: (dtype, shape)}, {"y": (dtype, shape)})


def difference(shape=("rows", 3)):
    """minus = a - b, then add = a + b: an output order that is not alphabetical."""
    nodes = [helper.make_node("Sub", ["a", "b"], ["minus"]), helper.make_node("Add", ["a", "b"], ["add"])]
    port = ("float32", shape)
    return model_of(nodes, {"a": port, "b": port}, {"minus": port, "add": port})


def linear(weights, rows="rows"):
    """y = x @ weights"""
    x, y = (("float32", [rows, size]) for size in weights.shape)
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": y}, {"w": weights})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def save(model, path="model.onnx"):
    Path(path).write_bytes(model.SerializeToString())
    return path


def execute(*command, status=0, text=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=text, timeout=300, **options)
    assert done.returncode == status, os.fsdecode(done.stdout + done.stderr)
    return done


def call(*arguments, **options):
    return execute(*COMMAND, *arguments, text=False, **options)


def printed(*arguments):
    return call(*arguments).stdout.decode()


def reported(*arguments):
    return json.loads(printed(*arguments, "--json"))


def refused(*arguments, status=1):
    done = call(*arguments, status=status)
    assert done.stdout == b""
    return done.stderr.decode()
