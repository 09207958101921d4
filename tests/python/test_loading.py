"""Opening models, and what they say about themselves."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import corten
from builders import EXAMPLE, difference, echo, linear, normal, save

WEIGHTS = normal(200, 100)


def assert_multiplies(model, rows=2):
    x = normal(rows, 200, seed=1)
    np.testing.assert_allclose(model.run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference", ["cpu", "reference"]])
def test_the_example_agrees_with_onnxruntime(backend):
    feeds = {"image": normal(2, 3, 48, 48)}
    (wanted,) = onnxruntime.InferenceSession(EXAMPLE / "model.onnx").run(None, feeds)
    results = corten.load(EXAMPLE / "model.onnx", backend).run(feeds)
    np.testing.assert_allclose(results["logits"], wanted, rtol=1e-4, atol=1e-3)


def test_paths_and_bytes(tmp_path):
    path = save(linear(WEIGHTS), tmp_path / "modèle sans suffixe")
    for origin in (path, str(path), path.read_bytes(), memoryview(path.read_bytes())):
        assert_multiplies(corten.load(origin, threads=np.int64(2)))


def test_a_bytearray_may_change_after_loading():
    content = bytearray(linear(WEIGHTS).SerializeToString())
    model = corten.load(content)
    content[:] = bytes(len(content))
    assert_multiplies(model)


def test_ports_are_as_declared():
    model = corten.load(echo("int64", ["past + 1", None, 7]).SerializeToString())
    assert model.inputs == (corten.Port("x", np.dtype("int64"), ("past + 1", None, 7)),)
    assert [port.name for port in model.outputs] == ["y"]
    assert corten.load(echo().SerializeToString()).inputs[0].shape is None


def test_facts_about_a_model():
    source = difference()
    onnx.helper.set_model_props(source, {"author": "Zoë"})
    model = corten.load(source.SerializeToString(), backend="reference")
    assert (model.format.lower(), model.metadata["author"], model.operators) == ("onnx", "Zoë", {"Add": 1, "Sub": 1})
    assert "['a', 'b'] -> ['minus', 'add']" in repr(model)
    assert model.steps() == []
    model.run({"a": normal(2, 3), "b": normal(2, 3)})
    assert {step.backend for step in model.steps()} == {"reference"}
    assert {"cpu", "reference"} <= set(corten.backends())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backend": "abacus"}, corten.BackendError, "abacus"),
        ({"backend": []}, corten.InputError, "empty"),
        ({"backend": None}, corten.InputError, "backend"),
        ({"threads": 0}, corten.InputError, "threads"),
        ({"threads": -1}, corten.InputError, "threads"),
        ({"threads": 1.5}, corten.InputError, "threads"),
        ({"precision": "fp8"}, corten.InputError, "fp8"),
        ({"precision": 16}, corten.InputError, "precision"),
        ({"path_or_bytes": None}, corten.InputError, "NoneType"),
        ({"path_or_bytes": "absent.onnx"}, corten.FileError, "absent.onnx"),
        ({"path_or_bytes": "nul\0.onnx"}, corten.FileError, "cannot read"),
        ({"path_or_bytes": b"<!DOCTYPE html><html></html>"}, corten.ModelError, "HTML|web page"),
    ],
)
def test_wrong_arguments(options, error, words):
    with pytest.raises(error, match=words) as raised:
        corten.load(**{"path_or_bytes": echo().SerializeToString(), **options})
    assert isinstance(raised.value, corten.Error)
    assert type(pickle.loads(pickle.dumps(raised.value))) is error


def test_external_weights_behind_a_hub_caches_links(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/main"
    snapshot.mkdir(parents=True)
    onnx.save(linear(WEIGHTS), snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for shard, name in enumerate(["model.onnx", "model.onnx_data"]):
        (tmp_path / f"models--a--b/blobs/{shard}").mkdir(parents=True)
        (snapshot / name).rename(tmp_path / f"models--a--b/blobs/{shard}/blob")
        (snapshot / name).symlink_to(f"../../blobs/{shard}/blob")
    model = corten.load(snapshot / "model.onnx")
    assert_multiplies(model)
    assert_multiplies(pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("replacement", [linear(-WEIGHTS), echo()], ids=["same size", "shorter"])
def test_exporting_over_a_loaded_file_gives_the_old_answer_or_an_error(tmp_path, replacement):
    path = save(linear(WEIGHTS), tmp_path / "model.onnx")
    os.utime(path, (0, 0))
    model = corten.load(path)
    assert_multiplies(model)
    save(replacement, path)
    for rows in (2, 1, 64):
        try:
            assert_multiplies(model, rows)
        except corten.FileError as error:
            assert "overwritten" in str(error)
    with pytest.raises(corten.FileError, match="overwritten"):
        pickle.dumps(model)


def test_a_large_table_is_read_as_calls_need_it(tmp_path):
    table = normal(5000, 300)
    helper, types = onnx.helper, onnx.TensorProto
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["rows"])],
        "lookup",
        [helper.make_tensor_value_info("ids", types.INT64, ["count"])],
        [helper.make_tensor_value_info("rows", types.FLOAT, ["count", 300])],
        [onnx.numpy_helper.from_array(table, "table")],
    )
    path = save(helper.make_model(graph), tmp_path / "model.onnx")
    model, ids = corten.load(path), np.array([4999, 0, -7, 1234, 0])
    np.testing.assert_array_equal(model.run({"ids": ids})["rows"], table[ids])
    path.write_bytes(b"")
    np.testing.assert_array_equal(model.run({"ids": ids[::-1]})["rows"], table[ids[::-1]])
    with pytest.raises(corten.FileError, match="overwritten"):
        model.run({"ids": np.array([2500, 2501])})


def test_the_stubs_match_the_native_module():
    done = subprocess.run([sys.executable, "-m", "mypy.stubtest", "corten._core"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
