"""Sharing a process: its threads, forks, signals, quotas, floating-point mode and stacks."""

import ctypes
import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soak
from demanding import COUNTDOWN, add_one, stateful_loop
from isolation import finish, isolated, pretend_groups, pytestmark, start_child, workers  # noqa: F401
from onnx import helper
from samples import FORMATS, bits, inputs_for

import corten
from builders import linear, model_of, normal

PRODUCT, X = linear(normal(256, 256)).SerializeToString(), {"x": normal(128, 256, seed=1)}


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("name", FORMATS)
def test_one_model_gives_the_same_bits_on_many_threads(name):
    alone, model = (corten.load(FORMATS[name](), threads=threads) for threads in (1, 3))
    calls = [inputs_for(alone, batch) for batch in (1, 2, 5)]
    wanted = [bits(alone.run(call)) for call in calls]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda call: bits(model.run(call)), calls * 8)) == wanted * 8


@isolated
def test_models_share_one_pool():
    before, models = thread_count(), [corten.load(PRODUCT, threads=threads) for threads in (2, 3, 3, 2, 3)]
    assert len({model.run(X)["y"].tobytes() for model in models}) == 1
    assert thread_count() == before + 2


@isolated
def test_idle_workers_sleep_and_take_no_signals():
    def activity():
        lines = [line.split() for task in workers() for line in (task / "status").read_text().splitlines()]
        return [line[1] for line in lines if line[0] in ("State:", "voluntary_ctxt_switches:")]

    model = corten.load(PRODUCT, threads=3)
    for _ in range(5):
        model.run(X)
    while activity()[::2] != ["S", "S"]:
        time.sleep(0.01)
    time.sleep(0.05)
    asleep = activity()
    time.sleep(0.3)
    assert activity() == asleep
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM


V1, V2 = "3:cpu,cpuacct:/pod\n", "0::/pod/worker\n"


@pytest.mark.parametrize(
    ("membership", "files", "is_limited"),
    [
        (V1, {"cpu/pod/cpu.cfs_quota_us": "100000", "cpu/pod/cpu.cfs_period_us": "100000"}, True),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "100000"}, False),
        (V2, {"pod/worker/cgroup.controllers": "cpu", "pod/worker/cpu.max": "50000 100000"}, True),
        (V2, {"pod/worker/cgroup.controllers": "cpu", "pod/cpu.max": "150000 100000"}, True),
        (V2, {"pod/worker/cgroup.controllers": "cpu", "pod/worker/cpu.max": "max 100000"}, False),
    ],
)
@isolated
def test_a_quota_sizes_the_pool(tmp_path, membership, files, is_limited):
    os.environ.pop("CORTEN_THREADS", None)
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    if len(os.sched_getaffinity(0)) < 2 or len({path.read_text() for path in siblings}) < 2:
        pytest.skip()
    pretend_groups(tmp_path, membership, files)
    corten.load(PRODUCT).run(X)
    assert (thread_count() == 1) == is_limited


def fork_beside(disturb, check, forks):
    """Forks children that `check`, while another thread keeps doing `disturb`."""
    done = threading.Event()

    def keep_on():
        while not done.is_set():
            disturb()

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(keep_on) for _ in range(2)]
        try:
            for _ in range(forks):
                time.sleep(0.001)
                finish(start_child(check))
        finally:
            done.set()
        for other in others:
            other.result()


@pytest.mark.parametrize("name", FORMATS)
@isolated
def test_a_child_works_when_forked_while_others_load_plan_and_run(name):
    latest = [corten.load(FORMATS[name](), threads=2)]
    inputs = inputs_for(latest[0])
    wanted = bits(latest[0].run(inputs))

    def disturb():
        latest[0] = model = corten.load(FORMATS[name](), threads=2)
        model.run(inputs), model.run(inputs)

    def check():
        assert bits(latest[0].run(inputs)) == wanted

    fork_beside(disturb, check, forks=6)


@isolated
def test_a_child_has_the_state_of_a_finished_call():
    model = corten.load(stateful_loop())
    add_one(model, 3)

    def check():
        total = add_one(model, 3)
        assert total >= 2 and add_one(model, 4) == total + 1

    fork_beside(lambda: add_one(model, 3), check, forks=20)


@isolated
def test_a_fork_does_not_wait_for_an_endless_call():
    model, cancel = corten.load(COUNTDOWN), corten.Cancel()
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(model.run, {"x": np.float32(np.inf)}, cancel=cancel)
        time.sleep(0.05)
        finish(start_child(lambda: np.testing.assert_equal(model.run({"x": 4.0})["y"], 1)))
        cancel.cancel()
        assert isinstance(endless.exception(), corten.CancelledError)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets MXCSR")
@pytest.mark.parametrize("mode", [0x9FC0, 0x7F80, 0x1900], ids=["subnormals are zero", "rounding to zero", "traps"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@isolated
def test_the_callers_floating_point_mode_stays_and_plays_no_part(mode, backend):
    nodes = [helper.make_node("Mul", ["w", "w"], ["squares"]), helper.make_node("Div", ["x", "squares"], ["y"])]
    x, w, port = normal(600, 300), normal(300, seed=1), ("float32", [600, 300])
    x[::2] *= np.float32(1e-40)
    w[0] = 0
    with np.errstate(all="ignore"):
        wanted = x / (w * w)
    content, mxcsr = model_of(nodes, {"x": port}, {"y": port}, {"w": w}).SerializeToString(), 7
    standard, changed, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm = ctypes.CDLL("libm.so.6")
    libm.fegetenv(standard), libm.fegetenv(changed)
    changed[mxcsr] = mode
    libm.fesetenv(changed)
    # The workers start here, and would inherit the mode.
    model = corten.load(content, backend, threads=3)
    results = [model.run({"x": x})["y"] for _ in range(10 if backend == "cpu" else 1)]
    libm.fegetenv(after), libm.fesetenv(standard)
    assert after[mxcsr] & ~0x3F == mode
    np.testing.assert_array_equal(results, [wanted] * len(results))


@pytest.mark.parametrize(
    ("operator", "shape", "is_flushed"),
    [("MatMul", [8, 8], True), ("Mul", [8], True), ("Add", [8], True), ("Add", [], False), ("Max", [8], False)],
)
def test_subnormal_weights_count_as_zero_but_epsilons_and_bounds_stay(operator, shape, is_flushed):
    x, w = np.full((2, 8), "Mul" in operator, np.float32), np.abs(normal(*shape)) * np.float32(1e-40)
    port = ("float32", [2, 8])
    content = model_of([helper.make_node(operator, ["x", "w"], ["y"])], {"x": port}, {"y": port}, {"w": w})
    y = corten.load(content.SerializeToString(), "cpu").run({"x": x})["y"]
    np.testing.assert_array_equal(y, np.broadcast_to(0 if is_flushed else w, y.shape))


def on_a_small_stack(work):
    threading.stack_size(64 << 10)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("name", FORMATS)
@isolated
def test_a_small_stack(name):
    model = corten.load(FORMATS[name]())
    inputs = inputs_for(model)
    saved = on_a_small_stack(lambda: corten.load(FORMATS[name]()).to_bytes())
    assert bits(on_a_small_stack(lambda: corten.load(saved).run(inputs))) == bits(model.run(inputs))


@isolated
def test_a_deep_graph_on_a_small_stack():
    depth, port = 3000, ("float32", None)
    nodes = [helper.make_node("Concat", [f"v{at}", "v0"], [f"v{at + 1}"], axis=0) for at in range(depth)]
    content = model_of(nodes, {"v0": ("float32", [1])}, {f"v{depth}": port}).SerializeToString()
    assert on_a_small_stack(lambda: corten.load(content).run({"v0": [2.0]}))[f"v{depth}"].tolist() == [2] * (depth + 1)


@isolated
def test_the_soak_runs():
    """Its verdict on memory takes minutes."""
    assert "files" not in soak.main(seconds=0)
