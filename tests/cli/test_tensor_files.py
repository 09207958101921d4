"""Tensors and labels in the forms that users have them."""

from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from builders import call, difference, echo, normal, printed, refused, reported, save
from shared_data import shared

A, B = normal(2, 3), normal(2, 3, seed=1)


def echoed(dtype, shape, *arguments):
    call("run", save(echo(dtype, shape)), *arguments, "-o", "y.npy")
    return np.load("y.npy")


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.asfortranarray(np.random.default_rng(0).random((2, 3)).astype(">f8")), "float32"),
        (np.array([np.inf, np.nan, 1e-3]), "float16"),
        (np.array([101, -7]), "int32"),
        (np.array([101, -7], np.int32), "int64"),
        (np.array([1.0, 0.0]), "bool"),
        (np.array([3, 4]), "float32"),
    ],
)
def test_arrays_take_the_inputs_type(array, dtype):
    np.savez_compressed("x.npz", x=array)
    np.testing.assert_array_equal(echoed(dtype, None, "x.npz"), array.astype(dtype), strict=True)
    assert f"x: converted from {array.dtype.name}" in printed("run", "model.onnx", "x.npz")


@pytest.mark.parametrize(
    ("array", "dtype", "words"),
    [
        (np.array([1, 0.5]), "int64", "element 1: int64 cannot hold 0.5"),
        (np.array([2**31]), "int32", "cannot hold 2147483648"),
        (np.array([np.nan]), "uint8", "cannot hold NaN"),
        (np.array([1e39]), "float32", "too large for float32"),
        (np.zeros((1, 4, 4, 3), np.uint8), "float32", "scale it as the model expects"),
    ],
)
def test_conversions_that_would_lose_something_are_refused(array, dtype, words):
    np.save("x.npy", array)
    assert words in refused("run", save(echo(dtype)), "x.npy")


@pytest.mark.parametrize("names", [("", ""), ("input_0", "other"), ("a", "b")])
def test_onnx_tensors_alone_or_in_their_folder(names):
    Path("set").mkdir()
    for file, name, array in [("input_0", names[0], A), ("input_1", names[1], B), ("output_0", "", A - B)]:
        Path(f"set/{file}.pb").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    files = ["set/input_0.pb", "set/input_1.pb"]
    call("run", save(difference()), *(files[::-1] if names[0] == "a" else files), "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["minus"], A - B)
    assert reported("compare", "model.onnx", "set", "--against", "set")["tensors"][0]["absolute"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "1 -2.5 3e2 4 5 6",
        "\ufeff1,-2.5,300,\r\n4,5,6\r\n\r\n",
        "\n1\t-2.5:300\n+4\n5.\n6\n",
        "# saved by NumPy\n[[1, -2.5, 300], [4, 5, 6]]",
        "model/out:0, Float32 : 1.000000 -2.500000 300.000000 4.000000 5.000000 6.000000 \n",
    ],
)
def test_text_tensors(text):
    Path("x.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(echoed("float32", ["n", 3], "x.txt"), [[1, -2.5, 300], [4, 5, 6]])


def test_text_needs_a_shape_and_the_right_numbers():
    Path("x.txt").write_text(f"1 2 3\n4 5 {2**63 - 1}")
    assert echoed("int64", ["a", "b"], "x.txt", "--shape", "3x2").tolist() == [[1, 2], [3, 4], [5, 2**63 - 1]]
    assert "--shape" in refused("run", "model.onnx", "x.txt")
    assert "6 numbers, not 4" in refused("run", save(echo(shape=[2, 2])), "x.txt")
    Path("x.txt").write_text("1 2\n3 four")
    assert '"four" in line 2 is not a number' in refused("run", "model.onnx", "x.txt")


def test_real_values_for_a_quantised_input():
    model = shared("tflite/tiny_ad_int8.tflite")
    (port,) = reported("inspect", model)["inputs"]
    scale, zero = port["quantization"].values()
    real = 30 * normal(1, port["shape"][1])
    np.savetxt("real.txt", real)
    np.save("stored.npy", np.clip(np.round(real / scale) + zero, -128, 127).astype(np.int8))
    assert "--quantize" in refused("run", model, "real.txt")
    assert reported("run", model, "real.txt", "-q")["outputs"] == reported("run", model, "stored.npy")["outputs"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("\ufeff0 cat\r\n1 big dog\r\n2 eel\r\n", None),
        ("2: eel\n0: cat\n1:big dog", None),
        ("1,cat\n2,big dog\n3,eel", None),
        ("{0: 'cat',\n 1: \"big dog\",\n 2: 'eel'}", None),
        ("background\ncat\nbig dog\neel", None),
        ("0\tcat\n2\teel", ["cat", "", "eel"]),
        ("0 degrees\n90 degrees\n180 degrees", ["0 degrees", "90 degrees", "180 degrees"]),
        ("7\n8\n9", ["7", "8", "9"]),
    ],
)
def test_label_files(text, labels):
    Path("labels.txt").write_bytes(text.encode())
    np.save("x.npy", np.array([[3, 2, 1]], np.float32))
    (output,) = reported("run", save(echo()), "x.npy", "--labels", "labels.txt")["outputs"]
    assert [best["label"] for best in output["top"][0]] == (labels or ["cat", "big dog", "eel"])


def test_a_quantised_classifier_sees_an_espresso():
    model, labels = shared("tflite/mobilenet_v2_224_int8.tflite"), shared("tflite/imagenet_labels.txt")
    (output,) = reported("run", model, shared("photos/coffee.png"), "--labels", labels)["outputs"]
    assert output["top"][0][0]["label"] == "espresso"
