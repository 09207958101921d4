"""A GPU in someone else's process: threads, forks, stopping, rest and memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cases import LAYERS
from nets import assert_alike, build, check, on_each_gpu, printed_by, start

import corten


@on_each_gpu
def test_threads_and_models_get_the_same_bits_as_alone(backend):
    def lookup(net):
        return net.Softmax(net.Gather(net.input(50, 8), net.given(np.arange(5))))

    def outcome(call):
        try:
            return call[0].run(call[1])
        except corten.InputError as error:
            return str(error)

    (product, x), (table, y) = build(LAYERS["linear-odd"]), build(lookup)
    product, table = check(product, x, backend), check(table, y, backend)
    calls = []
    for shift in range(60):
        calls.append((product, {name: array + shift for name, array in x.items()}))
        calls.append((table, y | {"input1": np.array([0, 1, 2, 3, shift])}))
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(outcome, calls)), list(map(outcome, calls)))


@on_each_gpu
def test_a_stopped_call_leaves_a_model_that_works(backend):
    def many_kernels(net):
        x = net.given(net.normal(3, 2), ["n", 2])
        for width in range(2, 8):
            x = net.Softmax(net.Pad(x, [0, 0, 0, 1]) if width % 2 else net.linear(x, width, width + 1))
        return x

    (model, feeds), cancel = build(many_kernels), corten.Cancel()
    loaded = corten.load(model, backend)
    with pytest.raises(corten.TimedOutError):
        loaded.run(feeds, timeout=0.001)
    assert_alike(loaded.run(feeds), corten.load(model, "reference").run(feeds))
    cancel.cancel()
    with pytest.raises(corten.CancelledError):
        loaded.run(feeds, cancel=cancel)


@on_each_gpu
def test_the_memory_limit_counts_results_on_the_host(backend):
    model, feeds = build(lambda net: net.Neg(net.given(net.normal(4), ["n"])))
    loaded = corten.load(model, backend, memory_limit=1 << 20)
    with pytest.raises(corten.OutOfMemoryError, match="limit"):
        loaded.run({"input0": np.ones(1 << 20, np.float32)})
    np.testing.assert_equal(*loaded.run(feeds).values(), -feeds["input0"])


@on_each_gpu
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_says_why_not_and_leaves_the_parent_alone(backend):
    script = """
        import signal, threading
        model, feeds = build(lambda net: net.Neg(net.given(net.normal(5), ["n"])))
        loaded, busy, eye = check(model, feeds, backend), check(model, feeds, backend), np.eye(2, dtype=np.float32)
        corten.gemm(eye, eye, backend=backend)
        stop = threading.Event()

        def keep_busy():
            while not stop.is_set():
                busy.run(feeds)

        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(3):
            if not os.fork():
                signal.alarm(20)
                for attempt in (
                    lambda: loaded.run(feeds),
                    lambda: loaded.run({"input0": np.ones(1, np.float32)}),
                    lambda: corten.load(model, backend),
                    lambda: corten.gemm(eye, eye, backend=backend),
                ):
                    with pytest.raises(corten.BackendError, match="forked.*spawn instead"):
                        attempt()
                assert backend not in corten.backends()
                del loaded
                check(model, feeds, "cpu")
                sys.exit(0)
            print(os.wait()[1])
        stop.set()
        thread.join()
        print(np.array_equal(*loaded.run(feeds).values(), -feeds["input0"]))
    """
    assert printed_by(start(script, backend)).split() == ["0", "0", "0", "True"]


@on_each_gpu
@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="it calls the C library")
def test_listing_devices_leaves_a_childs_exit_as_it_was(backend, monkeypatch):
    monkeypatch.setenv("CORTEN_TEST_BACKENDS", backend)  # so that nothing is listed before the script begins
    script = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"handled")), None)
        corten.backends()
        if not os.fork():
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        check(*build(lambda net: net.Neg(net.input(5))), backend)
    """
    assert printed_by(start(script, backend)).split() == ["handled", "3", "handled"]


@on_each_gpu
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="this system has no /proc")
def test_memory_stays_flat_and_an_idle_process_rests(backend):
    """Where the device is the CPU, its memory is the process's."""
    script = """
        import time
        net = Net()
        x = net.given(net.normal(2, 1 << 18), ["n", 1 << 18])
        model, x = net.finish(net.Add(x, net.ReduceMax(net.Mul(x, net.normal(1 << 18)), [1]))), net.normal(9, 1 << 18)
        kept = corten.load(model, backend)

        def megabytes_after(rounds):
            for number in range(rounds):
                corten.load(model, backend).run({"input0": x[:2]})
                kept.run({"input0": x[: 2 + number % 8]})
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

        print(-megabytes_after(16) + megabytes_after(48))
        time.sleep(0.2)
        print(-time.process_time() + (time.sleep(0.5) or time.process_time()))
    """
    growth, seconds = map(float, printed_by(start(script, backend)).split())
    assert growth < 40
    assert seconds < 0.025
