"""`python -m corten.onnxruntime`, with the real package installed beside it."""

import os
import sys

import pytest

from builders import execute, linear, normal, save

LAUNCHER = ["-m", "corten.onnxruntime"]
PROGRAM = """
import importlib.util, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import neighbour

assert importlib.util.find_spec("onnxruntime") and __name__ == "__main__"
print(onnxruntime.InferenceSession.__module__, InvalidArgument.__module__, *sys.argv[1:])
sys.exit(3)
"""
FAMILY = """
import multiprocessing, subprocess, sys

def report():
    import onnxruntime.capi._pybind_state as native
    print(native.InferenceSession.__module__, flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start(), child.join()
    subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)"])
"""


def python(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


@pytest.mark.parametrize("form", ["script", "command", "module", "code"])
def test_a_program_runs_as_it_would_but_for_the_import(form, tmp_path):
    (tmp_path / "neighbour.py").touch()
    (program := tmp_path / "app.py").write_text(PROGRAM)
    program.chmod(0o755)
    target = {"script": [program], "command": ["app.py"], "module": ["-m", "app"], "code": ["-c", PROGRAM]}[form]
    folder, environment = tmp_path if len(target) == 2 else "/", os.environ | {"PATH": str(tmp_path)}
    done = python(*LAUNCHER, *target, "--help", "x", status=3, cwd=folder, env=environment)
    assert done.stdout == "corten.onnxruntime._session corten.onnxruntime._errors --help x\n"


def test_child_processes_are_redirected_too(tmp_path):
    (tmp_path / "app.py").write_text(FAMILY)
    assert python(*LAUNCHER, tmp_path / "app.py").stdout.split() == [
        "corten.onnxruntime._session",
        "corten.onnxruntime",
    ]


def test_the_real_package_is_left_alone():
    code = "import corten.onnxruntime as c, onnxruntime as o; print(o.__name__); c.install()"
    done = python("-c", code, status=1)
    assert done.stdout == "onnxruntime\n" and "already imported" in done.stderr


def test_the_real_quantiser_stays_within_reach(tmp_path):
    save(linear(normal(8, 4)), tmp_path / "model.onnx")
    code = """
import onnxruntime, onnxruntime.quantization as tools
tools.quantize_dynamic("model.onnx", "small.onnx")
print(*onnxruntime.InferenceSession("small.onnx")._corten.operators)
"""
    assert "MatMulInteger" in python(*LAUNCHER, "-c", code, cwd=tmp_path).stdout


def test_wrong_arguments_are_named():
    assert "usage:" in python(*LAUNCHER, status=2).stderr
    assert "no script or command 'missing.py'" in python(*LAUNCHER, "missing.py", status=1).stderr
