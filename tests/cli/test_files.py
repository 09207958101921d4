"""`corten run` on NumPy's files."""

import os
import subprocess
import zipfile
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from builders import call, difference, echo, linear, model_of, normal, refused, reported, save

A, B = normal(2, 3), normal(2, 3, seed=1)


@pytest.fixture
def pair():
    np.save("a.npy", A)
    np.save("b.npy", B)
    return save(difference())


@pytest.mark.parametrize(
    "array",
    [
        *(np.arange(6).reshape(2, 3).astype(code) for code in ("?", "u1", "i2", ">i4", "u8", "f2", ">f4", "f8")),
        np.asfortranarray(normal(2, 3, 4)),
        np.array(2.5, np.float32),
        np.zeros((0, 3), np.float32),
        np.arange(3),
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}",
)
def test_arrays_come_back(array):
    native = array.astype(array.dtype.newbyteorder("="))
    np.save("x.npy", array)
    call("run", save(echo(native.dtype)), "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), native, strict=True)


def test_bfloat16_is_read_and_written_wide():
    array = A.astype(ml_dtypes.bfloat16)
    np.save("x.npy", array)
    call("run", save(echo(array.dtype)), "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), array.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "files",
    [
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b.npy a=a.npy",
        "named.npz",
        "unnamed.npz",
        "a.npy b=named.npz",
        "lr=1.png b.npy",
    ],
)
def test_ways_to_give_inputs(pair, files):
    np.savez_compressed("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)
    Path("lr=1.png").write_bytes(Path("a.npy").read_bytes())
    call("run", pair, *files.split(), "--output", "out.npz")
    with np.load("out.npz") as results:
        assert list(results) == ["minus", "add"]
        np.testing.assert_array_equal(results["minus"], A - B)


def test_a_name_may_hold_anything(pair):
    call("run", save(echo(name="/block/x=1:0")), "/block/x=1:0=a.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), A)


def test_pipes(pair):
    np.savez("both.npz", a=A, b=B)
    call("run", pair, "/dev/stdin", "-o", "out.npz", input=Path("both.npz").read_bytes())
    np.testing.assert_array_equal(np.load("out.npz")["add"], A + B)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("a.npy", 'missing input: "b"'),
        ("a.npy b.npy a.npy", "no input is left"),
        ("c=a.npy", 'no input "c"; it takes ["a", "b"]'),
        ("a=a.npy a=b.npy", "given twice"),
        ("a.npy wide.npy", 'input "b": expected float32 [rows, 3], got float32 [3, 2]'),
        ("absent.npy", "absent.npy: cannot read"),
        (".", "cannot read"),
        ("empty", "the file is empty"),
        ("model.onnx", "not a .npy, .npz, PNG or JPEG"),
        ("words.npy", "<U3"),
        ("half.npy", "cut short"),
        ("half.npz", "damaged or incomplete"),
        ("flipped.npz", "damaged or incomplete"),
    ],
)
def test_wrong_files(pair, files, words):
    np.save("wide.npy", A.T)
    np.save("words.npy", np.array(["cat"]))
    np.savez("both.npz", a=A, b=B)
    Path("empty").touch()
    Path("half.npy").write_bytes(Path("a.npy").read_bytes()[:-1])
    Path("half.npz").write_bytes(Path("both.npz").read_bytes()[:300])
    Path("flipped.npz").write_bytes(Path("both.npz").read_bytes().replace(A.tobytes(), B.tobytes()))
    Path("out.npz").write_text("kept")
    assert words in refused("run", pair, *files.split(), "-o", "out.npz")
    assert Path("out.npz").read_text() == "kept"


@pytest.mark.parametrize(
    ("output", "words"), [("model.onnx", "is being read"), ("out.npy", "2 outputs"), ("no/out.npz", "cannot write")]
)
def test_wrong_destinations_leave_nothing(pair, output, words):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in refused("run", pair, "a.npy", "b.npy", "-o", output)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("weights", "command"),
    [
        ("w", "run model.onnx a.npy -o ./w"),
        ("w", "inspect model.onnx --dot w"),
        ("w", "profile model.onnx --trace w"),
        ("w.tosa", "convert model.onnx w.tosa"),
        ("w.corten", "convert model.onnx w.corten"),
    ],
)
def test_external_weights_are_not_written_over(pair, weights, command):
    onnx.save(linear(B.T), "model.onnx", save_as_external_data=True, location=weights, size_threshold=0)
    assert "is being read" in refused(*command.split())
    assert Path(weights).read_bytes() == B.T.tobytes()


def test_an_input_in_a_folder_is_not_written_over():
    onnx.save_tensor(onnx.numpy_helper.from_array(A), "input_0.pb")
    assert "is being read" in refused("run", save(echo()), ".", "-o", "input_0.pb")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run model.onnx --labels /dev/zero", "over 256 MiB"),
        ("accuracy model.onnx . --list /dev/zero", "over 256 MiB"),
        ("run model.onnx /dev/stdin", "over 256 MiB"),
        ("run model.onnx /dev/zero", "not a .npy"),
        ("compare model.onnx --against /dev/zero", "not a .npy"),
    ],
)
def test_a_file_with_no_end_is_refused(command, words):
    save(echo(shape=[1, 3, 2, 2]))
    with subprocess.Popen(["yes", "1"], stdout=subprocess.PIPE) as ones:
        assert words in call(*command.split(), status=1, stdin=ones.stdout).stderr.decode()


def test_no_entry_leads_out_of_the_folder_that_it_is_unpacked_in(pair):
    entries = {"/a/y": "a/y#0", "a/y": "a/y", "../../y": "y", "..\\z": "z", "C:/x": "C/x", "y:0": "y:0", "/b": "b"}
    nodes = [helper.make_node("Add", ["x", last], [name]) for last, name in pairwise(["x", *entries])]
    save(model_of(nodes, {"x": ("float32", [2, 3])}, dict.fromkeys(entries, ("float32", [2, 3]))))
    call("run", "model.onnx", "a.npy", "-o", "out.npz")
    assert zipfile.ZipFile("out.npz").namelist() == [f"{entry}.npy" for entry in entries.values()]
    np.testing.assert_array_equal(np.load("out.npz")["a/y#0"], A + A)
    report = reported("compare", "model.onnx", "a.npy", "--against", "out.npz")
    assert [tensor["name"] for tensor in report["tensors"]] == list(entries)


def test_a_sequence_is_not_cut_down_to_one_array(pair):
    model = model_of([helper.make_node("SplitToSequence", ["x"], ["rows"])], {"x": ("float32", [2, 3])}, {})
    model.graph.output.append(helper.make_tensor_sequence_value_info("rows", TensorProto.FLOAT, None))
    assert "save them as .npz" in refused("run", save(model), "a.npy", "-o", "rows.npy")


def test_an_empty_cell_is_not_passed_over():
    Path("x.csv").write_text("1,2,\n3, ,4\n")
    assert "line 2 has no number between" in refused("run", save(echo(shape=["n"])), "x.csv")


def test_saving_keeps_links_and_permissions(pair):
    Path("private.npz").touch(0o600)
    Path("link.npz").symlink_to("private.npz")
    call("run", pair, "a.npy", "b.npy", "-o", "link.npz")
    call("run", pair, "a.npy", "b.npy", "-o", "new.npz")
    assert Path("private.npz").read_bytes() == Path("new.npz").read_bytes()
    assert os.stat("private.npz").st_mode & 0o777 == 0o600
    assert os.stat("new.npz").st_mode == os.stat("a.npy").st_mode


def npy(header, version=1):
    return b"\x93NUMPY" + bytes([version, 0]) + len(header).to_bytes(2 if version == 1 else 4, "little") + header


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (npy(b"[" * 100), "its descr cannot be read"),
        (b"\x93NUMPY\3\0\xff\xff\xff\xff", "over 64 KiB"),
        (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"), "its shape cannot be read"),
        (npy(b"{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (1,)}"), "a record"),
        (npy(b"{'descr': '<U3', 'fortran_order': False, 'shape': (1,)}"), '"<U3"'),
    ],
    ids=["brackets", "length", "shape", "record", "text"],
)
def test_a_header_that_cannot_be_used_is_refused(content, words):
    Path("x.npy").write_bytes(content)
    assert words in refused("run", save(echo()), "x.npy")


def test_a_header_as_other_writers_spell_it():
    Path("x.npy").write_bytes(npy(b'{"shape":(2L,),"fortran_order":False,"descr":"<f4"}', 2) + np.float32([1, 2]).data)
    call("run", save(echo()), "x.npy", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [1, 2]
