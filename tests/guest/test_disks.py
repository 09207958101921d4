"""Full and read-only disks, and model files that change under a loaded model."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from isolation import isolated, mount, private_mounts, pytestmark  # noqa: F401
from samples import FORMATS, bits, inputs_for

import corten
from builders import EXAMPLE, linear, model_of, normal, refused, save

WEIGHTS, X = normal(300, 200), normal(4, 300, seed=1)
READ_ONLY_AGAIN = 0x21


def trouble(folder, kind):
    """Makes `folder` a disk that holds one file, and can take no more."""
    private_mounts()
    mount("none", folder, options="size=16k")
    (folder / "old.corten").write_text("old")
    if kind == "read-only":
        mount("none", folder, READ_ONLY_AGAIN)
    else:
        (folder / "ballast").write_bytes(bytes(12 << 10))
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(("kind", "words"), [("full", "No space left"), ("read-only", "Read-only")])
@isolated
def test_a_write_that_fails_loses_nothing(tmp_path, kind, words):
    model, before = corten.load(EXAMPLE / "model.onnx"), trouble(tmp_path, kind)
    with pytest.raises(corten.FileError, match=words):
        model.save(tmp_path / "old.corten")
    for arguments in [["convert", EXAMPLE / "model.onnx"], ["run", EXAMPLE / "model.onnx", EXAMPLE / "star.png", "-o"]]:
        assert words in refused(*arguments, tmp_path / "old.corten")
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "old.corten").read_text()) == (before, "old")


@pytest.mark.skipif("opencl" not in os.environ.get("CORTEN_TEST_BACKENDS", ""), reason="only a GPU has a cache")
@pytest.mark.parametrize("kind", ["full", "read-only"])
@isolated
def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, kind):
    (cache := tmp_path / "cache").mkdir()
    trouble(cache, kind)
    np.save(tmp_path / "x.npy", X)
    command = ["run", save(linear(WEIGHTS), tmp_path / "m.onnx"), "x.npy", "--backend", "opencl", "--output", "y.npy"]
    environment = os.environ | {"CORTEN_CACHE": str(cache)}
    subprocess.run([sys.executable, "-m", "corten", *command], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), X @ WEIGHTS, atol=1e-3)
    assert sorted(path.name for path in cache.rglob("*") if path.is_file()) in (
        ["old.corten"],
        ["ballast", "old.corten"],
    )


def truncate(path):
    os.truncate(path, 0)


def overwrite_unseen(path):
    """Changes four bytes, and keeps the size and the time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\x7e" * 4)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_external_weights(folder):
    folder.mkdir()
    onnx.save(onnx.load(EXAMPLE / "model.onnx"), folder / "m.onnx", save_as_external_data=True, location="weights")
    return folder / "m.onnx"


@pytest.mark.parametrize("damage", [truncate, overwrite_unseen])
@pytest.mark.parametrize("name", [*FORMATS, "saved", "external"])
@isolated
def test_a_file_that_changes_gives_the_old_answers_or_an_error(tmp_path, name, damage):
    path = tmp_path / "model"
    if name == "saved":
        corten.load(FORMATS["paddle"]()).save(path)
    elif name == "external":
        path = with_external_weights(path)
    else:
        (shutil.copytree if FORMATS[name]().is_dir() else shutil.copy)(FORMATS[name](), path)
    witness, unused, used = (corten.load(path) for _ in range(3))
    calls = [inputs_for(witness, batch) for batch in (1, 2)]
    wanted = [bits(witness.run(call)) for call in calls]
    used.run(calls[0])
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.chmod(file.stat().st_mode | 0o200)
        damage(file)

    assert bits(used.run(calls[0])) == wanted[0]
    for model, number in [(unused, 0), (used, 1)]:
        try:
            assert bits(model.run(calls[number])) == wanted[number]
        except corten.FileError as error:
            assert "overwritten" in str(error)


@pytest.mark.parametrize("mode", [0o644, 0o400])
def test_a_write_that_keeps_the_size_and_the_time_is_seen(tmp_path, mode):
    model = corten.load(save(linear(WEIGHTS), tmp_path / "m.onnx"))
    overwrite_unseen(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").chmod(mode)
    for use in (lambda: model.run({"x": X}), model.to_bytes):
        with pytest.raises(corten.FileError, match="overwritten"):
            use()


@pytest.mark.parametrize(
    "change",
    [
        lambda path, model: path.unlink(),
        lambda path, model: path.rename(path.with_name("moved")),
        lambda path, model: os.link(path, path.with_name("linked")),
        lambda path, model: model.save(path),
    ],
    ids=["deleted", "renamed", "linked", "saved onto"],
)
def test_what_leaves_the_content_alone_does_no_harm(tmp_path, change):
    model = corten.load(save(linear(WEIGHTS), tmp_path / "m.onnx"))
    change(tmp_path / "m.onnx", model)
    for twin in (model, corten.load(model.to_bytes())):
        np.testing.assert_allclose(twin.run({"x": X})["y"], X @ WEIGHTS, atol=1e-3)


@isolated
def test_a_model_may_have_more_files_than_the_process_may_open(tmp_path):
    weights = {f"w{number}": normal(20_000, seed=number) for number in range(150)}
    port, path = ("float32", [20_000]), tmp_path / "model.onnx"
    proto = model_of([onnx.helper.make_node("Max", ["x", *weights], ["y"])], {"x": port}, {"y": port}, weights)
    onnx.save(proto, path, save_as_external_data=True, all_tensors_to_one_file=False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    model, x = corten.load(path), normal(20_000, seed=150)
    np.testing.assert_array_equal(model.run({"x": x})["y"], np.max([x, *weights.values()], 0))


def test_a_device_is_no_model():
    with pytest.raises(corten.Error, match="/dev/zero: it is a device"):
        corten.load("/dev/zero")
