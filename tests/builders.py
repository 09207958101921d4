"""Small ONNX models, a judge of results, and ways to call the command and other programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/shapes"
COMMAND = [sys.executable, "-m", "corten"]


def model_of(nodes, inputs, outputs, constants=None, **fields):
    """`inputs` and `outputs` map each name to a type and a shape, or to None. `fields` are the model's."""

    def declare(name, port):
        if port is None:
            return ValueInfoProto(name=name)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(port[0])), port[1])

    inputs, outputs = ([declare(*item) for item in ports.items()] for ports in (inputs, outputs))
    weights = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    usual = {"producer_name": "builders", "opset_imports": [helper.make_opsetid("", 21)]}
    return helper.make_model(helper.make_graph(nodes, "test", inputs, outputs, weights), **usual | fields)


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


def assert_close(got, want, share=1e-5, steps=0):
    """Lists of results agree: integers to `steps`, and floats to a `share` of each one's largest finite magnitude."""
    for ours, theirs in zip(got, want, strict=True):
        if isinstance(theirs, list):
            assert_close(ours, theirs, share, steps)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        is_whole, ours, theirs = theirs.dtype.kind in "biu", ours.astype(np.float64), theirs.astype(np.float64)
        allowed = steps if is_whole else share * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed)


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
