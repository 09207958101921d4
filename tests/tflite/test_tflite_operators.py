"""Holds each operator to LiteRT."""

import re
from pathlib import Path

import numpy as np
import pytest
from flatbuffer_models import Graph, Node, Tensor, given, litert, run, serialize
from operator_cases import CASES, label

import corten
from builders import assert_close


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES, ids=label)
def test_agrees_with_litert(case, backend):
    graph = Graph([case.node])
    content, arrays = serialize(graph), [tensor.data for tensor in graph.inputs]
    model = corten.load(content, backend=backend)
    is_quantized = case.node.outputs[0].scale is not None
    steps = case.steps if is_quantized and backend != "reference" else case.exact_steps
    calls = [arrays, [np.flip(array) for array in arrays], arrays] if model.is_stateful else [arrays]
    for call, want in zip(calls, litert(content, calls, case.kernels), strict=True):
        assert_close(run(model, call), want, case.share, steps)


def test_every_listed_operator_is_tested():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page.split("## TFLite")[1].split("\n## ")[0]))
    others = [*Path(__file__).parent.glob("test_*.py"), Path(__file__).with_name("small_graphs.py")]
    elsewhere = "".join(path.read_text() for path in others)
    assert len(listed) > 100
    assert not listed - {case.node.name for case in CASES} - set(re.findall(r'"(\w+)"', elsewhere))


def test_the_reference_compares_bytes_as_coarsely_as_litert():
    x, y = (
        given(np.arange(-128, 128).reshape(shape), "int8", scale=scale)
        for shape, scale in [((-1, 1), 0.011), (-1, 0.007)]
    )
    content = serialize(Graph([Node("EQUAL", [x, y], [Tensor("bool")])]))
    assert_close(run(corten.load(content, "reference"), [x.data, y.data]), litert(content, [[x.data, y.data]])[0])
