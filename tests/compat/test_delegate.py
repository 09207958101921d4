"""LiteRT with the delegate, against LiteRT alone and Corten alone."""

import os
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate
from delegation import WHOLE, delegated, dense_layers
from flatbuffer_models import BUILTIN, XNNPACK, Graph, Node, Tensor, constant, given, invoke, litert, run, serialize
from operator_cases import CASES, label, real
from published import MODELS, sample
from small_graphs import accumulator, loop, single, vector

import corten
from builders import assert_close


def partitions(interpreter):
    return [node for node in interpreter._get_ops_details() if node["op_name"] == "DELEGATE"]


@pytest.mark.parametrize("case", CASES, ids=label)
def test_each_operator_is_taken_and_agrees_with_litert(case):
    graph = Graph([case.node])
    content, arrays = serialize(graph), [tensor.data for tensor in graph.inputs]
    calls = [arrays] * (3 if any(tensor and tensor.fields.get("isVariable") for tensor in case.node.inputs) else 1)
    interpreter = delegated(content, {"backends": "CpuRef"})
    assert len(partitions(interpreter)) == (case.node.name != "BUCKETIZE")
    for got, want in zip(invoke(interpreter, calls), litert(content, calls, case.kernels), strict=True):
        assert_close(got, want, case.share, case.exact_steps)


@pytest.mark.skipif(not MODELS, reason="CORTEN_TEST_DATA is not set")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_published_model_is_taken_whole_and_gives_cortens_answers(path):
    model, rng, interpreter = corten.load(path), np.random.default_rng(0), delegated(path.read_bytes(), WHOLE, XNNPACK)
    calls = [[sample(port, rng) for port in model.inputs] for _ in range(3)]
    answers = invoke(interpreter, calls)
    for got, call in zip(answers, calls, strict=True):
        assert_close(got, run(model, call), share=1e-5)
    interpreter.reset_all_variables()
    assert_close(invoke(interpreter, calls[:1])[0], answers[0], share=0)
    assert len(partitions(interpreter)) == 1


@pytest.mark.parametrize("kernels", [BUILTIN, XNNPACK])
@pytest.mark.parametrize("middle", [None, "BUCKETIZE"])
def test_partitions_follow_resized_inputs(middle, kernels):
    content = dense_layers(middle)
    interpreter = delegated(content, kernels=kernels)
    assert len(partitions(interpreter)) == (2 if middle else 1)
    for shape in [(2, 4), (5, 4), (1, 4), (2, 3, 4), (2, 4)]:
        calls = [[real(*shape).data], [real(*shape).data]]
        for got, want in zip(invoke(interpreter, calls), litert(content, calls), strict=True):
            assert_close(got, want)


def test_output_shapes_are_known_before_the_first_call():
    interpreter = delegated(dense_layers())
    interpreter.resize_tensor_input(0, [7, 4])
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [7, 4]


def test_shapes_may_depend_on_data():
    found = Tensor("int64", (1, 1))
    content = serialize(Graph([Node("WHERE", [given([True] * 4)], [found]), Node("NEG", [found], [Tensor("int64")])]))
    calls = [[np.array(truths, bool)] for truths in [[1, 0, 1, 1], [0, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]]]
    for got, want in zip(invoke(delegated(content, WHOLE), calls), litert(content, calls), strict=True):
        assert_close(got, want)


def test_loops_and_resources_stay_with_litert_and_their_arithmetic_does_not():
    loop_calls = [[np.int32([start]), vector().data] for start in [0, 2, 9, 0]]
    for content, calls in [(loop(1), loop_calls), (accumulator(), [[vector().data]] * 3)]:
        for got, want in zip(invoke(delegated(content), calls), litert(content, calls), strict=True):
            assert_close(got, want)
    assert len(partitions(delegated(accumulator()))) == 1


def test_one_delegate_serves_several_interpreters():
    delegate, x = load_delegate(corten.delegate_path()), vector().data
    negate, square = (
        Interpreter(model_content=serialize(single(name, vector())), experimental_delegates=[delegate])
        for name in ["NEG", "SQUARE"]
    )
    assert_close([*invoke(negate, [[x]])[0], *invoke(square, [[x]])[0]], [-x, x * x])


def test_shapes_that_do_not_fit_are_an_error_and_do_no_harm():
    interpreter, x = delegated(serialize(single("ADD", vector(), constant([1, 2, 3], "float32")))), vector().data
    with pytest.raises(RuntimeError, match=r"Corten: ADD.*5"):
        invoke(interpreter, [[np.zeros(5, np.float32)]])
    assert_close(invoke(interpreter, [[x]])[0], [2 * x])


def test_fallback_can_be_refused_or_logged(capfd):
    with pytest.raises((RuntimeError, ValueError), match=r"5 of 6 nodes are delegated\s+node 3: BUCKETIZE"):
        delegated(dense_layers("BUCKETIZE"), WHOLE)
    delegated(dense_layers("BUCKETIZE"), {"logging-severity": "info"})
    assert "Corten: 5 of 6 nodes are delegated" in capfd.readouterr().err


COUNT_NEW_THREADS = """
import os, sys, corten
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate
delegates, kernels = [load_delegate(corten.delegate_path())], OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
before = len(os.listdir("/proc/self/task"))
interpreter = Interpreter(None, sys.stdin.buffer.read(), delegates, int(sys.argv[1]), kernels)
interpreter.allocate_tensors()
interpreter.invoke()
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.parametrize(("interpreter", "environment", "workers"), [(1, "", 0), (3, "2", 2), (1, "2", 1)])
def test_the_interpreter_sets_the_number_of_threads(interpreter, environment, workers):
    content, variables = serialize(single("TANH", real(1000, 1000))), os.environ | {"CORTEN_THREADS": environment}
    command = [sys.executable, "-c", COUNT_NEW_THREADS, str(interpreter)]
    assert int(subprocess.check_output(command, input=content, env=variables)) == workers


def test_arm_nns_options_are_accepted():
    settings = {"backends": "GpuAcc,CpuAcc, CpuRef", "number-of-threads": 1, "enable-fast-math": True}
    settings |= {
        "reduce-fp32-to-fp16": False,
        "gpu-tuning-level": 2,
        "debug-data": "false",
        "logging-severity": "error",
    }
    assert_close(
        invoke(delegated(serialize(single("NEG", vector())), settings), [[vector().data]])[0], [-vector().data]
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backends": "EthosNAcc"}, 'no backend "EthosNAcc"'),
        ({"number-of-threads": "many"}, "not a number"),
        ({"number-of-threads": 5000}, "from 1 to"),
        ({"reduce-fp32-to-fp16": "perhaps"}, "neither true nor false"),
        ({"serialize-to-dot": "graph.dot"}, "no such report"),
        ({"backend": "CpuAcc"}, 'option "backend": there is no such option'),
    ],
)
def test_wrong_options_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        load_delegate(corten.delegate_path(), settings)
