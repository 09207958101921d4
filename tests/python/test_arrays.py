"""Arrays on their way into and out of a model."""

import gc
import pickle
import platform
import sys
import tracemalloc
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import corten
from builders import difference, echo, model_of, normal

TYPES = [
    *(
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "float32",
        "float64",
    ),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint4),
]


def load(model):
    return corten.load(model.SerializeToString())


def through(value, dtype="float32"):
    return load(echo(dtype)).run({"x": value})["y"]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_comes_back(dtype):
    array = np.arange(-2, 4).reshape(2, 3).astype(dtype)
    assert load(echo(dtype)).inputs[0].dtype == dtype
    for given in (array, array.T, pickle.loads(pickle.dumps(array))):
        result = through(given, dtype)
        assert (result.dtype, result.shape, result.tolist()) == (given.dtype, given.shape, given.tolist())


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[::-1, ::2, 1:],
        lambda a: a[:, :0],
        lambda a: a[1, 2, 3],
        lambda a: a[1, 2, 3, ...],
        lambda a: np.broadcast_to(a[0, 0], (5, 4)),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(">f4").T,
        lambda a: np.frombuffer(b"\0" + a.tobytes(), np.float32, offset=1),
        np.asfortranarray,
        memoryview,
    ],
)
def test_any_layout_gives_the_same_values(view):
    given = view(normal(2, 3, 4))
    np.testing.assert_array_equal(through(given), np.asarray(given, np.float32), strict=True)


def test_both_names_for_int64_are_one_type():
    assert through(np.array([7], np.longlong), "int64").tolist() == [7]


def test_python_numbers_take_the_inputs_type():
    np.testing.assert_array_equal(through([[1, 0.5]]), np.array([[1, 0.5]], np.float32), strict=True)
    np.testing.assert_array_equal(through(16000, "int32"), np.array(16000, np.int32), strict=True)
    np.testing.assert_array_equal(through([[]], "int64"), np.zeros((1, 0), np.int64), strict=True)


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "int64"), ([300], "uint8"), ([-1], "uint8"), (2, "bool")])
def test_python_numbers_that_do_not_fit_are_refused(value, dtype):
    with pytest.raises(corten.InputError, match='"x"'):
        through(value, dtype)


def test_results_belong_to_the_caller():
    port = ("float32", [3])
    nodes = [helper.make_node("Identity", [source], [name]) for source, name in ("xa", "xb", "wc", "nd", "ne")]
    graph = model_of(
        [helper.make_node("Neg", ["x"], ["n"]), *nodes], {"x": port}, dict.fromkeys("abcde", port), {"w": normal(3)}
    )
    model, x = load(graph), normal(3, seed=1)
    first, second = model.run({"x": x}), model.run({"x": x})
    for result in first.values():
        result += 1
    third = model.run({"x": x})
    del model
    gc.collect()
    np.testing.assert_array_equal(x, normal(3, seed=1))
    for name, wanted in zip("abcde", [x, x, normal(3), -x, -x], strict=True):
        np.testing.assert_array_equal([first[name], second[name], third[name]], [wanted + 1, wanted, wanted])


def test_a_view_keeps_its_result_from_being_reused():
    model = load(difference())
    inputs = [normal(2000, 3, seed=seed) for seed in range(6)]
    kept = [model.run({"a": array, "b": array})["add"][-1] for array in inputs]
    np.testing.assert_array_equal(kept, [2 * array[-1] for array in inputs])


def test_dense_arrays_are_neither_copied_nor_kept():
    model, array = load(difference()), normal(100_000, 3)
    model.run({"a": array, "b": array})
    references = sys.getrefcount(array)
    tracemalloc.start()
    model.run({"a": array, "b": array})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert sys.getrefcount(array) == references


def test_results_are_in_output_order_whatever_the_mapping():
    a, b = normal(2, 3), normal(2, 3, seed=1)
    results = load(difference()).run(MappingProxyType({"b": b, "a": a}))
    assert list(results) == ["minus", "add"]
    np.testing.assert_array_equal(list(results.values()), [a - b, a + b])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"a": np.zeros((2, 3)), "b": normal(2, 3)}, 'input "a": expected float32 [rows, 3], got float64 [2, 3]'),
        ({"a": normal(2, 3), "b": normal(2, 4)}, 'input "b": expected float32 [rows, 3], got float32 [2, 4]'),
        ({"a": np.zeros(2, complex)}, 'input "a": expected float32 [rows, 3], got complex128 [2]'),
        ({"a": None}, 'input "a": expected float32 [rows, 3], got object []'),
        ({"a": [[1], [1, 2]]}, 'input "a": cannot make an array of this list'),
        ({"a": normal(2, 3)}, 'missing input: "b" (float32 [rows, 3])'),
        ({"c": normal(2, 3)}, 'no input "c"; it takes "a"'),
        ({"a": normal(2, 3), "b": normal(4, 3)}, '"b" [4, 3]'),
        ({0: normal(2, 3)}, "must be a str, not 0"),
        (normal(2, 3), 'expected a dict with the keys ["a", "b"], got ndarray'),
    ],
)
def test_a_wrong_input_is_named(inputs, words):
    with pytest.raises(corten.InputError) as raised:
        load(difference()).run(inputs)
    assert words in str(raised.value)


@pytest.mark.parametrize("backend", ["cpu"] + ["cpu:portable"] * (platform.machine() == "x86_64"))
def test_every_float16_is_widened_exactly(backend):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)
    model = model_of([node], {"x": ("float16", halves.shape)}, {"y": ("float32", halves.shape)})
    widened = corten.load(model.SerializeToString(), backend=backend).run({"x": halves})["y"]
    np.testing.assert_array_equal(widened, halves.astype(np.float32))
