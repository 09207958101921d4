"""Timeouts, cancelling and Ctrl-C. A call that missed its stop would run into the child's cap on processor time."""

import os
import signal
import threading

import numpy as np
import pytest
from demanding import COUNTDOWN, FOLDING, SLOW, add_one, stateful_loop
from isolation import cap_time, isolated, pytestmark  # noqa: F401

import corten
import corten.onnxruntime
from builders import refused

ENDLESS = {"x": np.float32(np.inf)}


def soon(action, *arguments):
    threading.Timer(0.1, action, arguments).start()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"threads": threads}) for name in SLOW for threads in (1, 2)]
    + [(name, {"backend": "reference"}) for name in ("a loop", "boxes")],
    ids=str,
)
@isolated
def test_a_call_times_out_and_the_model_goes_on(name, options):
    content, inputs = SLOW[name]
    model, slow = corten.load(content, **options), inputs(slow=True)
    before = model.run(inputs(slow=False))
    with pytest.raises(corten.TimedOutError, match="timed out after 150ms"):
        model.run(slow, timeout=0.15)
    np.testing.assert_equal(model.run(inputs(slow=False), timeout=float("inf")), before)


@isolated
def test_folding_times_out():
    cap_time(3)
    with pytest.raises(TimeoutError):
        corten.load(FOLDING, timeout=0.1)


@isolated
def test_a_cancel_stops_a_call_one_that_waits_for_it_and_later_ones():
    model, cancel, stopped = corten.load(COUNTDOWN), corten.Cancel(), []

    def run():
        with pytest.raises(corten.CancelledError):
            model.run(ENDLESS, cancel=cancel, timeout=1000)
        stopped.append(True)

    other = threading.Thread(target=run)
    other.start()
    soon(cancel.cancel)
    run(), other.join(), run()
    assert len(stopped) == 3 and model.run({"x": 4.0}, cancel=corten.Cancel())["y"] == 1


@isolated
def test_a_stopped_call_leaves_the_state_as_it_was():
    model = corten.load(stateful_loop())
    assert add_one(model, 2) == 1
    for rounds, timeout in [(2**31, 0.1), (2, -1)]:
        with pytest.raises(corten.TimedOutError):
            add_one(model, rounds, timeout=timeout)
    assert add_one(model, 2) == 2


@pytest.mark.parametrize("name", ["loading", "a loop", "one step"])
@isolated
def test_ctrl_c(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    content, inputs = SLOW.get(name, (FOLDING, lambda slow: {}))
    slow = inputs(slow=True)
    soon(os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        corten.load(content).run(slow)


@isolated
def test_a_handler_that_returns_lets_the_call_go_on_and_cannot_deadlock():
    model, other, cancel = corten.load(stateful_loop()), corten.load(COUNTDOWN), corten.Cancel()

    def handler(*_):
        assert other.run({"x": 4.0})["y"] == 1
        with pytest.raises(corten.InputError, match="busy"):
            add_one(model, 1)
        soon(cancel.cancel)

    signal.signal(signal.SIGUSR1, handler)
    soon(os.kill, os.getpid(), signal.SIGUSR1)
    with pytest.raises(corten.CancelledError):
        add_one(model, 2**31, cancel=cancel)


@isolated
def test_onnxruntimes_terminate_flag():
    session, options = corten.onnxruntime.InferenceSession(COUNTDOWN), corten.onnxruntime.RunOptions()
    soon(setattr, options, "terminate", True)
    with pytest.raises(corten.Error, match="terminate flag"):
        session.run(None, ENDLESS, options)
    options.terminate = False
    assert session.run(None, {"x": 4.0}, options) == [1]


def test_the_commands_timeout(tmp_path):
    (tmp_path / "m.onnx").write_bytes(FOLDING)
    assert "timed out after 100ms" in refused("run", tmp_path / "m.onnx", "--timeout", "0.1")
    assert "expected seconds" in refused("run", tmp_path / "m.onnx", "--timeout", "soon", status=2)


@pytest.mark.parametrize("stops", [{"timeout": "1"}, {"timeout": float("nan")}, {"cancel": threading.Event()}])
def test_wrong_arguments(stops):
    with pytest.raises(corten.InputError, match=next(iter(stops))):
        corten.load(COUNTDOWN).run({"x": 4.0}, **stops)
