"""The memory limit, stated or not."""

import pickle
import resource

import numpy as np
import pytest
from demanding import COUNTDOWN, LARGE, of_size, of_weights, ones, onnx
from isolation import cap_memory, isolated, pretend_groups, pytestmark, status  # noqa: F401

import corten
from builders import EXAMPLE, refused

MIB = 1 << 20


def assert_refused(content, inputs, words, **options):
    """Also, that the process never came near to holding what was asked for."""
    before = status("VmHWM")
    with pytest.raises(corten.OutOfMemoryError, match=words):
        corten.load(content, **options).run(inputs)
    assert status("VmHWM") - before < 250 * MIB


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", LARGE)
@isolated
def test_an_input_that_asks_for_too_much(name, backend):
    assert_refused(LARGE[name], of_size(4, 2**25), "memory limit of 100000000", backend=backend, memory_limit="100MB")
    cap_memory(400 * MIB)
    assert_refused(LARGE[name], of_size(4, 2**25), "the system can spare", backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["a resize", "a sort"])
@isolated
def test_a_kernels_own_tables_count(name, backend):
    cap_memory(400 * MIB)
    assert_refused(LARGE[name], of_size(1, 17 << 20), "the system can spare", backend=backend)


@isolated
def test_by_default_more_than_the_machine_has_is_refused():
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert_refused(LARGE["a temporary"], of_size(2**20, 2**20), "the system can spare")
    assert_refused(of_weights(2**20, 2**20), {"x": ones(1, 2**20)}, "the system can spare")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod\n", {"pod/memory.max": "300000000", "pod/memory.current": "100000000"}),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": "300000000", "memory/memory.usage_in_bytes": "100000000"}),
    ],
    ids=["v2", "v1"],
)
@isolated
def test_a_control_groups_limit_is_the_default(tmp_path, membership, files):
    pretend_groups(tmp_path, membership, files)
    assert_refused(LARGE["a result"], of_size(64, MIB), "the system can spare 175")
    assert corten.load(LARGE["a result"]).run(of_size(16, MIB))["y"].shape == (16, MIB)


@isolated
def test_an_endless_loop_meets_the_limit():
    assert_refused(COUNTDOWN, {"x": np.float32(np.inf)}, "memory limit", memory_limit=16 * MIB)


def test_refusals_and_kept_results_use_none_of_the_limit_up():
    model = pickle.loads(pickle.dumps(corten.load(LARGE["a result"], memory_limit=6 * MIB)))
    kept = []
    for _ in range(4):
        kept.append(model.run(of_size(1, MIB))["y"])
        with pytest.raises(corten.OutOfMemoryError):
            model.run(of_size(2, MIB))
    assert all(result.sum() == MIB for result in kept)


def test_an_earlier_calls_working_memory_gives_way():
    body = "wide = Expand (x, size)  shares = Softmax (wide)  top = ReduceMax (shares)  y = Expand (top, other)"
    content = onnx(f"g (int64[2] size, int64[2] other, float[1, 1] x) => (float[R, C] y) {{ {body} }}")
    model, large, small = corten.load(content, memory_limit=12 * MIB), np.int64([2, MIB]), np.int64([2, 2])
    for size, other in [(large, small), (small, large)] * 2:
        assert model.run({"size": size, "other": other, "x": ones(1, 1)})["y"].shape == tuple(other)


def test_weights_count_once_for_all_plans():
    model = corten.load(of_weights(1000, 1000), memory_limit="10MB")
    for rows in (1, 2, 3, 50):
        np.testing.assert_allclose(model.run({"x": ones(rows, 1000)})["y"], 100, rtol=1e-4)
    with pytest.raises(corten.OutOfMemoryError):
        corten.load(of_weights(2000, 2000), memory_limit="10MB").run({"x": ones(1, 2000)})


def test_the_variable_and_the_command(monkeypatch):
    assert "memory limit of 1024" in refused("run", EXAMPLE / "model.onnx", "--memory-limit", "1 KiB")
    monkeypatch.setenv("CORTEN_MEMORY_LIMIT", "1MB")
    with pytest.raises(corten.OutOfMemoryError):
        corten.load(LARGE["a result"]).run(of_size(1, MIB))
    assert corten.load(LARGE["a result"], memory_limit=np.int64(8 * MIB)).run(of_size(1, MIB))["y"].all()
    monkeypatch.setenv("CORTEN_MEMORY_LIMIT", "lots")
    for limit, words in [(None, 'CORTEN_MEMORY_LIMIT: "lots" is not a size'), (-1, "not a size"), (0.5, "whole")]:
        with pytest.raises(corten.InputError, match=words):
            corten.load(COUNTDOWN, memory_limit=limit)
