"""Threads, forks and pickles."""

import copy
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import corten
from builders import linear, normal, save

WEIGHTS, X = normal(256, 256), normal(128, 256, seed=1)


@pytest.fixture
def model():
    return corten.load(linear(WEIGHTS).SerializeToString(), threads=2)


def check(model, rows=128):
    np.testing.assert_allclose(model.run({"x": X[:rows]})["y"], X[:rows] @ WEIGHTS, atol=1e-3)
    return rows


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda rows: check(model, rows), range(1, 40))) == list(range(1, 40))


def test_other_threads_run_during_a_call(model):
    check(model)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread gets a turn only if `run` gives the GIL up
    try:
        other.start()
        go.set()
        assert any(model.run({"x": X}) and ran.is_set() for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_child_process_runs_its_parents_model(model, method):
    check(model)
    child = multiprocessing.get_context(method).Process(target=check, args=(model,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check(model)


def test_a_pickle_keeps_the_options_and_outlives_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = corten.load(save(linear(WEIGHTS)), backend="reference")
    monkeypatch.chdir(tmp_path.parent)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        check(twin, rows=2)
        assert {step.backend for step in twin.steps()} == {"reference"}
