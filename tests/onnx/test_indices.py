"""An index that comes from data and lies outside its axis is an error, or means what the operator says."""

import numpy as np
import pytest
from oracles import BACKENDS, Constant, f32, floats, i32, i64, load, run, single

import corten

each = pytest.mark.parametrize
pytestmark = each("backend", BACKENDS)

STRAYS = [4, -5, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]

# Each indexes an axis of size four.
CASES = {
    "Gather": lambda at: single("Gather", floats(4, 3), i64([0, at])),
    "Gather, of one": lambda at: single("Gather", floats(3, 4), i64(at), axis=1),
    "Gather, from a table": lambda at: single("Gather", Constant(np.zeros((4, 2**17), np.float32)), i64([at, 0])),
    "GatherElements": lambda at: single("GatherElements", floats(3, 4), i64([[at], [0], [0]]), axis=1),
    "GatherND": lambda at: single("GatherND", floats(3, 4), i64([[1, at]])),
    "GatherND, in batches": lambda at: single("GatherND", floats(2, 4), i64([[at], [0]]), batch_dims=1),
    "ScatterElements": lambda at: single("ScatterElements", floats(3, 4), i64([[at], [0]]), floats(2, 1), axis=1),
    "ScatterND": lambda at: single("ScatterND", floats(4, 3), i64([[at]]), floats(1, 3)),
    "ScatterND, adding": lambda at: single("ScatterND", floats(3, 4), i64([[1, at]]), floats(1), reduction="add"),
    "MaxUnpool": lambda at: single("MaxUnpool", floats(1, 1, 2), i64([[[0, at]]]), kernel_shape=[2], strides=[2]),
    "NegativeLogLikelihoodLoss": lambda at: single("NegativeLogLikelihoodLoss", floats(2, 4), i64([at, 0])),
    "RoiAlign": lambda at: single("RoiAlign", floats(4, 1, 2, 2), f32([[0, 0, 1, 1]]), i64([at])),
    "TensorScatter": lambda at: single("TensorScatter", floats(1, 4, 2), floats(1, 1, 2), i64([at]), opset=24),
    "RotaryEmbedding": lambda at: single(
        "RotaryEmbedding", floats(1, 1, 1, 4), floats(4, 2), floats(4, 2), i64([[at]]), opset=23
    ),
}


@each("name", CASES)
def test_a_stray_index_is_an_error_that_leaves_the_model_usable(backend, name):
    model, feeds = CASES[name](3)
    model = load(model, backend)
    [before] = model.run(feeds).values()
    for stray in STRAYS:
        with pytest.raises(corten.InputError, match=f"index {stray} is outside an axis of size 4"):
            model.run(CASES[name](stray)[1])
    np.testing.assert_array_equal(*model.run(feeds).values(), before)


def test_a_stray_constant_index_is_refused(backend):
    for stray in STRAYS:
        with pytest.raises(corten.Error, match=r"outside an axis|cannot take"):
            run(*single("Gather", floats(4), Constant(i64(stray))), backend)


def test_a_sequence_cannot_be_reversed_past_its_end(backend):
    with pytest.raises(corten.InputError, match="outside an axis"):
        run(*single("ReverseSequence", floats(4, 1), i64([5])), backend)


def test_a_stray_class_is_never_hot(backend):
    [got] = run(*single("OneHot", i64(STRAYS), Constant(i64(4)), Constant(f32([0, 1]))), backend)
    assert got.shape == (len(STRAYS), 4) and not got.any()


def test_a_recurrence_ignores_lengths_past_its_end(backend):
    inputs = floats(3, 1, 2), floats(1, 2, 2), floats(1, 2, 2), None
    results = [run(*single("RNN", *inputs, i32([length]), hidden_size=2), backend)[0] for length in (3, 2**31 - 1)]
    np.testing.assert_array_equal(*results)


@each("mode", ["zeros", "border", "reflection"])
def test_a_grid_may_point_anywhere(backend, mode):
    grid = f32([1e30, -1e30, np.inf, np.nan, 3e9, 0]).reshape(1, 1, 3, 2)
    [got] = run(*single("GridSample", np.ones((1, 1, 4, 4), np.float32), grid, padding_mode=mode), backend)
    assert got.shape == (1, 1, 1, 3) and not (np.abs(got) > 1.001).any()
