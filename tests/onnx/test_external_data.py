"""Weights in files of their own: which are read, and what happens when they change."""

import os
import sys

import numpy as np
import onnx
import pytest
from oracles import BACKENDS, Constant, floats, single

import corten
from builders import assert_close, execute

each = pytest.mark.parametrize
WEIGHTS = np.random.default_rng(0).standard_normal((200, 200), dtype=np.float32)


def with_external_data(folder, location="weights.data", offset=0):
    model, _ = single("MatMul", floats(1, 200), Constant(WEIGHTS))
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "weights.data", "wb") as file:
        file.seek(offset)
        file.write(WEIGHTS.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_multiplies(model):
    x = floats(1, 200)
    assert_close(model.run({"x0": x}).values(), [x @ WEIGHTS])


def move_and_link(path, target):
    os.renames(path, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@each("backend", BACKENDS)
def test_weights_may_lie_beyond_four_gigabytes(backend, tmp_path):
    assert_multiplies(corten.load(with_external_data(tmp_path, offset=2**32 + 6), backend))


@each("location", ["../{name}/weights.data", "{folder}/weights.data", "a/../weights.data", "..\\{name}\\weights.data"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    path = with_external_data(tmp_path, location.format(name=tmp_path.name, folder=tmp_path))
    with pytest.raises(corten.ModelError, match="not inside the model's folder"):
        corten.load(path)


SNAPSHOT = "hub/models--a--b/snapshots/1/onnx"


@each(
    "folder, model, data",
    [
        ("own", None, "own/deeper/data"),
        ("own", "disk/model", "disk/data"),
        (SNAPSHOT, "hub/models--a--b/blobs/1", "hub/models--a--b/blobs/2"),
        (SNAPSHOT, "hub/models--a--b/blobs/1", "hub/blobs/bb/2"),
        (SNAPSHOT, "hub/blobs/aa/1", "hub/blobs/bb/2"),
        ("own", ".git/annex/objects/a/b/1/1", ".git/annex/objects/c/d/2/2"),
    ],
)
def test_links_into_the_models_own_store_are_followed(tmp_path, folder, model, data):
    path = with_external_data(tmp_path / folder)
    move_and_link(path.with_name("weights.data"), tmp_path / data)
    if model:
        move_and_link(path, tmp_path / model)
    assert_multiplies(corten.load(path))


@each(
    "folder, model, data",
    [
        ("own", None, "secret"),
        ("own", "own/deeper/model", "secret"),
        ("own", None, "own-not/secret"),
        ("own/snapshots/1", None, "blobs/secret"),
        (SNAPSHOT, "hub/blobs/aa/1", "hub/token"),
    ],
)
def test_a_link_to_any_other_file_is_refused(tmp_path, folder, model, data):
    path = with_external_data(tmp_path / folder)
    move_and_link(path.with_name("weights.data"), tmp_path / data)
    if model:
        move_and_link(path, tmp_path / model)
    with pytest.raises(corten.ModelError, match=r"weights\.data is a link to a file outside the model's folder"):
        corten.load(path)


def test_a_link_to_another_folder_is_refused(tmp_path):
    with_external_data(tmp_path / "other")
    path = with_external_data(tmp_path / "own", "up/other/weights.data")
    path.with_name("up").symlink_to("..")
    with pytest.raises(corten.ModelError, match="outside the model's folder"):
        corten.load(path)


def test_the_folder_itself_may_be_a_link_or_the_current_one(tmp_path, monkeypatch):
    with_external_data(tmp_path / "real", "./weights.data")
    (tmp_path / "link").symlink_to("real")
    assert_multiplies(corten.load(tmp_path / "link/model.onnx"))
    monkeypatch.chdir(tmp_path / "real")
    assert_multiplies(corten.load("model.onnx"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the system has no named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    path = with_external_data(tmp_path, "pipe")
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-c", "import sys, corten; corten.load(sys.argv[1])", path]
    assert "pipe is not a regular file" in execute(*command, status=1).stderr


@each("content, what", [(bytes(100), "cut short"), (b"version https://git-lfs", "Git LFS"), (None, "cannot read")])
def test_bad_data_files_are_named(tmp_path, content, what):
    path, data = with_external_data(tmp_path), tmp_path / "weights.data"
    data.unlink() if content is None else data.write_bytes(content)
    with pytest.raises(corten.Error, match=what) as caught:
        corten.load(path)
    assert "weights.data" in str(caught.value)


@each("backend", BACKENDS)
@each("content", [b"", bytes(WEIGHTS.nbytes)], ids=["emptied", "overwritten"])
def test_changed_data_gives_the_old_answers_or_an_error(backend, content, tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.data"
    os.utime(data, (0, 0))
    used, unused = corten.load(path, backend), corten.load(path, backend)
    assert_multiplies(used)
    data.write_bytes(content)
    assert_multiplies(used)
    with pytest.raises(corten.FileError, match=r"weights\.data was overwritten"):
        assert_multiplies(unused)


def test_data_that_is_replaced_by_a_new_file_gives_the_old_answers(tmp_path):
    model = corten.load(with_external_data(tmp_path))
    (tmp_path / "new").write_bytes(bytes(WEIGHTS.nbytes))
    (tmp_path / "new").replace(tmp_path / "weights.data")
    assert_multiplies(model)
