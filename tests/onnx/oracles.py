"""Builds small models, and holds Corten's answers to ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import builders
import corten

BACKENDS = ["cpu", "reference"]
_rng = np.random.default_rng(0)


def reseed():
    _rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def floats(*shape):
    return _rng.standard_normal(shape, dtype=np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return _rng.integers(low, high, shape, dtype=dtype)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


class Constant:
    """Marks an array as a weight of the model, not an input."""

    def __init__(self, array):
        self.array = np.asarray(array)


def model_of(nodes, feeds, outputs, constants=None, opset=21, functions=()):
    """The inputs have the types and ranks of `feeds`, and open sizes."""
    inputs = {name: (array.dtype, [None] * array.ndim) for name, array in feeds.items()}
    opsets = [helper.make_opsetid(*opset) for opset in [("", opset), ("com.microsoft", 1), ("local", 1)]]
    fields = {"ir_version": 10, "opset_imports": opsets, "functions": functions}
    return builders.model_of(nodes, inputs, dict.fromkeys(outputs), constants, **fields)


def single(operator, *inputs, outputs=1, opset=21, **attributes):
    """A model of one node, and its feeds. An input is an array, a `Constant`, or None to leave it out."""
    domain, _, name = operator.rpartition(".")
    named = {f"x{number}": value for number, value in enumerate(inputs)}
    feeds = {key: np.asarray(value) for key, value in named.items() if isinstance(value, np.ndarray | np.generic)}
    constants = {key: value.array for key, value in named.items() if isinstance(value, Constant)}
    results = [f"y{number}" for number in range(outputs)] if isinstance(outputs, int) else outputs
    given = [key if value is not None else "" for key, value in named.items()]
    node = helper.make_node(name, given, results, domain=domain, **attributes)
    return model_of([node], feeds, filter(None, results), constants, opset), feeds


def parsed(text, opset=21):
    """A model in ONNX's own text form."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def peer(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def load(model, backend="cpu"):
    return corten.load(model.SerializeToString(), backend=backend)


def run(model, feeds, backend="cpu"):
    return list(load(model, backend).run(feeds).values())


def assert_agrees(model, *calls, share=1e-5, steps=0):
    """One loaded model answers each of `calls` as ONNX Runtime does."""
    session, loaded = peer(model), [load(model, backend) for backend in BACKENDS]
    for feeds in calls:
        want = session.run(None, feeds)
        for ours in loaded:
            builders.assert_close(ours.run(feeds).values(), want, share, steps)


def check(operator, *inputs, share=1e-5, steps=0, **options):
    """Tests one operator against ONNX Runtime."""
    assert_agrees(*single(operator, *inputs, **options), share=share, steps=steps)
