"""The C library, as it is installed. CORTEN_C_BUILD names the folder in which cargo built it."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from demanding import COUNTDOWN
from flatbuffer_models import given, serialize
from onnx import helper
from small_graphs import accumulator, single

import corten
from builders import EXAMPLE, ROOT, difference, echo, execute, model_of, save

pytestmark = pytest.mark.skipif("CORTEN_C_BUILD" not in os.environ, reason="CORTEN_C_BUILD is not set")


def output(*command, **options):
    return execute(*command, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after installing, which must do no harm."""
    folder = tmp_path_factory.mktemp("c")
    output(ROOT / "scripts/install-c", folder / "first", Path(os.environ["CORTEN_C_BUILD"]).absolute())
    yield (folder / "first").rename(folder / "moved")
    (folder / "moved/lib/libcorten.a").unlink()


def test_the_example_builds_with_cmake_and_agrees_with_onnxruntime(prefix, tmp_path):
    output("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    model = EXAMPLE / "model.onnx"
    (want,) = onnxruntime.InferenceSession(model).run(None, {"image": np.zeros((1, 3, 48, 48), np.float32)})
    for program in ["run", "run_static"]:
        results, timing = output(tmp_path / program, model, 2).splitlines()
        assert results.startswith("logits [1, 5] ") and timing.endswith(" ms a call")
        np.testing.assert_allclose(np.float32(results.split()[3:]), want[0], atol=1e-4)
    assert "libcorten" not in output("ldd", tmp_path / "run_static")


def test_the_library_keeps_the_headers_promises(prefix, tmp_path):
    port = {"x": ("float32", [1])}
    save(model_of([helper.make_node("Levitate", ["x"], ["y"])], port, {"y": port["x"]}), tmp_path / "unknown.onnx")
    save(difference(), tmp_path / "difference.onnx")
    save(echo("int64"), tmp_path / "echo.onnx")
    codes = given(np.zeros(3, "int8"), scale=0.5, zero=-3)
    (tmp_path / "quantized.tflite").write_bytes(serialize(single("DEQUANTIZE", codes)))
    (tmp_path / "accumulator.tflite").write_bytes(accumulator())
    (tmp_path / "countdown.onnx").write_bytes(COUNTDOWN)

    environment = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", f"corten = {corten.__version__}", env=environment))
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]
    output("cc", *strict, Path(__file__).with_name("checks.c"), *flags, "-o", tmp_path / "checks")
    printed = output("./checks", cwd=tmp_path, env=environment)
    assert printed.split() == [corten.__version__, ",".join(corten.backends())]


def test_the_header_declares_what_the_library_exports(prefix):
    header = prefix / "include/corten.h"
    output("c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", header)
    exported = re.findall(r" T (corten_\w+)", output("nm", "--dynamic", prefix / "lib/libcorten.so"))
    assert sorted(exported) == sorted(re.findall(r"\b(corten_\w+)\(", header.read_text()))
