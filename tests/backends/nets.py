"""Builds small ONNX models from calls, and judges a backend's results by those of the reference."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import corten

# CORTEN_TEST_BACKENDS names backends that must work. Without it, all that this machine has are tested.
BACKENDS = os.environ.get("CORTEN_TEST_BACKENDS", "").split() or [b for b in corten.backends() if b != "reference"]
GPUS = [name for name in BACKENDS if not name.startswith("cpu")]
on_each_gpu = pytest.mark.parametrize("backend", GPUS)
TOLERANCE = {"exact": 2e-5, "f16": 4e-3, "bf16": 3e-2}


class Net:
    """`net.Add(x, 1.0)` adds a node. Numbers and arrays become constants, and lists become int64 constants."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.constants, self.ports, self.feeds = [], [], [], {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, dtype=np.float32)

    def weights(self, *shape, fan_in):
        return self.normal(*shape) / np.float32(fan_in**0.5)

    def input(self, *shape):
        return self.given(self.normal(*shape))

    def given(self, array, declared=None):
        name, code = f"input{len(self.feeds)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self.ports.append(helper.make_tensor_value_info(name, code, declared or array.shape))
        self.feeds[name] = array
        return name

    def named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, results=1, **attributes):
            names = [f"{operator}{len(self.nodes)}.{number}" for number in range(results)]
            self.nodes.append(helper.make_node(operator, list(map(self.named, inputs)), names, **attributes))
            return names[0] if results == 1 else names

        return add

    def linear(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs)), self.normal(outputs))

    def conv(self, x, inputs, outputs, kernel, group=1, **attributes):
        weights = self.weights(outputs, inputs // group, *kernel, fan_in=inputs // group * np.prod(kernel))
        return self.Conv(x, weights, self.normal(outputs), group=group, **attributes)

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def finish(self, outputs):
        """The model's bytes. `outputs` is a float32 value, or a list of such values or of values and their types."""
        outputs = [outputs] if isinstance(outputs, str) else outputs
        typed = [(output, "float32") if isinstance(output, str) else output for output in outputs]
        codes = [(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))) for name, dtype in typed]
        ports = [helper.make_tensor_value_info(name, code, None) for name, code in codes]
        graph = helper.make_graph(self.nodes, "test", self.ports, ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def build(case):
    net = Net()
    return net.finish(case(net)), net.feeds


def assert_alike(results, expected, precision="exact"):
    """Integers are equal. Each float is near its expected value, by the measure of that value or of a typical one."""
    assert list(results) == list(expected)
    for (name, result), wanted in zip(results.items(), expected.values(), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted, name)
            continue
        tolerance = TOLERANCE["f16" if wanted.dtype == np.float16 else precision]
        finite = np.abs(wanted[np.isfinite(wanted)].astype(np.float64))
        typical = np.percentile(finite, 90) if finite.size else 0
        np.testing.assert_allclose(result, wanted, tolerance, 2 * tolerance * typical, err_msg=name)


def check(model, feeds, backend, precision="exact"):
    """Runs three times, since a backend may go about a repeated call differently."""
    expected, loaded = corten.load(model, "reference").run(feeds), corten.load(model, backend, precision=precision)
    first = loaded.run(feeds)
    assert_alike(first, expected, precision)
    for _ in range(2):
        np.testing.assert_equal(loaded.run(feeds), first)
    return loaded


def start(script, backend):
    """Starts a script in a process of its own, where it finds `backend` and all that is here."""
    opening = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from nets import *; backend = {backend!r}\n"
    )
    command = [sys.executable, "-c", opening + textwrap.dedent(script)]
    # Python's copy of the environment: a loaded driver may have changed the process's own, and with it the devices.
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ)


def printed_by(process):
    try:
        printed, complaints = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, complaints
    return printed
