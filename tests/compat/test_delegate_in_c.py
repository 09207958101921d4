"""Both of the delegate's ABIs, in a program with no Python. TFLite's C library comes from pymicro-wakeword."""

import ctypes
import subprocess
from importlib.util import find_spec
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from armnn_files import table
from delegation import dense_layers
from flatbuffer_models import Graph, Node, Tensor, litert, run, serialize
from operator_cases import real
from published import MODELS, sample

import corten
from builders import assert_close

BOTH = pytest.mark.parametrize("abi", ["classic", "opaque"])


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    package = find_spec("pymicro_wakeword") or pytest.skip("pymicro-wakeword is not installed")
    library = next(Path(package.origin).parent.rglob("libtensorflowlite_c.so"))
    source, program = Path(__file__).with_name("tflite_host.c"), tmp_path_factory.mktemp("host") / "host"
    subprocess.run(
        ["cc", "-Wall", "-Werror", source, library, f"-Wl,-rpath,{library.parent}", "-ldl", "-o", program], check=True
    )
    return program


def tflite_settings(backends, more):
    builder = flatbuffers.Builder()
    fields = {6: (2,), 15: (backends, None, more)}
    builder.Finish(table(builder, [fields.get(number) for number in range(16)]))
    return builder.Output()


def hosted(host, abi, content, x, backends="CpuAcc", more='{"logging-severity": "info", "enable-fast-math": true}'):
    model, settings = host.with_name("model.tflite"), host.with_name("settings")
    model.write_bytes(content)
    settings.write_bytes(tflite_settings(backends, more))
    command = [host, abi, corten.delegate_path(), model, str(len(x)), settings]
    return subprocess.run(command, input=x.tobytes(), capture_output=True, timeout=120)


def assert_gives(done, want, words):
    assert done.returncode == 0 and words in done.stderr.decode(), done.stderr.decode()
    assert_close([np.frombuffer(done.stdout, want.dtype).reshape(want.shape)], [want])


@BOTH
def test_a_split_graph_is_resized(host, abi):
    content, x = dense_layers("BUCKETIZE"), real(5, 4).data
    assert_gives(hosted(host, abi, content, x), litert(content, [[x]])[0][0], "5 of 6 nodes")


@BOTH
def test_a_shape_may_depend_on_data(host, abi):
    content = serialize(Graph([Node("WHERE", [real(1)], [Tensor("int64", (1, 1))])]))
    assert_gives(hosted(host, abi, content, np.float32([0, 3, 0, 1])), np.int64([1, 3]), "1 of 1 nodes")


@BOTH
@pytest.mark.skipif(not MODELS, reason="CORTEN_TEST_DATA is not set")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_published_model_gives_cortens_answer(host, abi, path):
    model = corten.load(path)
    x, nodes = sample(model.inputs[0], np.random.default_rng(0)), sum(model.operators.values())
    taken = nodes - (abi == "opaque") * model.operators.get("DENSIFY", 0)
    assert_gives(hosted(host, abi, path.read_bytes(), x), run(model, [x])[0], f"{taken} of {nodes} nodes")


@pytest.mark.parametrize(("backends", "more", "words"), [("Npu", "", 'no backend "Npu"'), ("", "[1]", "JSON object")])
def test_wrong_settings_make_no_delegate(host, backends, more, words):
    done = hosted(host, "opaque", dense_layers(), real(2, 4).data, backends, more)
    assert done.returncode == 1 and words in done.stderr.decode()


def test_the_opaque_delegate_names_the_function_that_it_misses(capfd):
    stable = (ctypes.POINTER(ctypes.c_void_p) * 4).in_dll(ctypes.CDLL(corten.delegate_path()), "TFL_TheStableDelegate")
    assert ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(stable[3][0])(None) is None
    assert "needs TfLiteOpaqueDelegateCreate" in capfd.readouterr().err
