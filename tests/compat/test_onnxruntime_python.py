"""`corten.onnxruntime`. A test that takes `ort` runs on the real package too."""

import pickle
import queue

import numpy as np
import onnxruntime
import pytest
from onnx_models import appending, described

import corten.onnxruntime as ours
from builders import echo, normal, save

CPU = "CPUExecutionProvider"
MODEL = described().SerializeToString()
A, B = normal(2, 3), normal(2, 3, seed=1)
FEED = {"a": A, "b": B}
errors = ours.capi.onnxruntime_pybind11_state


@pytest.fixture(params=[ours, onnxruntime], ids=["corten", "real"])
def ort(request):
    return request.param


def test_outputs_come_as_a_list_in_the_order_asked(ort, tmp_path):
    session = ort.InferenceSession(save(described(), tmp_path / "model.onnx"), providers=[CPU])
    np.testing.assert_equal(session.run(None, FEED), [A - B, A + B])
    np.testing.assert_equal(session.run([], FEED), [A - B, A + B])
    np.testing.assert_equal(session.run(output_names=["add", "minus"], input_feed=FEED), [A + B, A - B])
    np.testing.assert_equal(session.run(["add"], {"a": A.tolist(), "b": ort.OrtValue.ortvalue_from_numpy(B)}), [A + B])


def test_sequences_are_lists(ort):
    session = ort.InferenceSession(appending().SerializeToString())
    np.testing.assert_equal(session.run(None, {"list": [A], "x": B[:1]}), [[A, B[:1]]])


@pytest.mark.parametrize(
    "model",
    [described(), appending(), *(echo(dtype, [None, 2]) for dtype in ["float64", "float16", "bool", "uint8"])],
    ids=lambda model: str(model.graph.input[0].type.tensor_type.elem_type),
)
def test_a_model_is_described_as_the_real_package_does(model):
    def description(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("n", 4)
        session = ort.InferenceSession(model.SerializeToString(), options, [(CPU, {})])
        meta, ports = session.get_modelmeta(), [*session.get_inputs(), *session.get_outputs()]
        stated = {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}
        return stated, [(port.name, port.type, port.shape) for port in ports], session.get_provider_options()

    model.ir_version = 10
    assert description(ours) == description(onnxruntime)


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_the_real_defaults_and_no_other_names(kind):
    own, real = getattr(ours, kind)(), getattr(onnxruntime, kind)()
    for name in dir(real):
        if not name.startswith("_") and not callable(value := getattr(real, name)):
            assert getattr(own, name) == getattr(value, "value", value)
    with pytest.raises(AttributeError):
        own.intra_op_threads = 1


def test_errors_have_the_real_classes(ort, tmp_path):
    session, classes, stopped = ort.InferenceSession(MODEL), ort.capi.onnxruntime_pybind11_state, ort.RunOptions()
    stopped.terminate = True
    for kind, fail in [
        (classes.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "missing.onnx")),
        (classes.InvalidProtobuf, lambda: ort.InferenceSession(b"no model")),
        (TypeError, lambda: ort.InferenceSession(described())),
        (classes.InvalidArgument, lambda: session.run(None, {"a": A, "b": B.astype(np.float64)})),
        (classes.InvalidArgument, lambda: session.run(None, {**FEED, "c": A})),
        (classes.InvalidArgument, lambda: session.run(["times"], FEED)),
        (ValueError, lambda: session.run(None, {"a": A})),
        (classes.Fail, lambda: session.run(None, FEED, stopped)),
    ]:
        with pytest.raises(kind):
            fail()


def test_a_binding_reads_and_writes_the_callers_memory(ort):
    session, a, total = ort.InferenceSession(MODEL), A.copy(), np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
    binding.bind_cpu_input("b", B)
    binding.bind_output("add", "cpu", 0, 1, total.shape, total.ctypes.data)
    binding.bind_output("minus")
    for _ in range(2):
        a += 1
        session.run_with_iobinding(binding)
        np.testing.assert_equal([total, *binding.copy_outputs_to_cpu()], [a + B, a + B, a - B])
    minus = binding.get_outputs()[1]
    assert (minus.shape(), minus.data_type(), minus.element_type(), minus.device_name()) == (
        [2, 3],
        "tensor(float)",
        1,
        "cpu",
    )


def test_values_take_any_strides(ort):
    a, b = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32), ort.OrtValue.ortvalue_from_numpy(B)
    a.update_inplace(np.asfortranarray(A) if ort is ours else A)
    (total,) = ort.InferenceSession(MODEL).run_with_ort_values(["add"], {"a": a, "b": b})
    np.testing.assert_equal(total.numpy(), A + B)


def test_a_run_calls_back(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    session.run_async(["add"], FEED, lambda *answer: answers.put(answer), "mine")
    np.testing.assert_equal(answers.get(timeout=60), ([A + B], "mine", ""))


class Named(ours.InferenceSession):
    def __init__(self, content):
        super().__init__(content, providers=ours.get_available_providers()[-1:])
        self.name = "named"


def test_a_subclass_pickles():
    session = pickle.loads(pickle.dumps(Named(MODEL)))
    np.testing.assert_equal((session.name, session._providers, session.run(["add"], FEED)), ("named", [CPU], [A + B]))


def test_a_missing_provider_is_an_error_unless_another_is_listed():
    with pytest.raises(errors.EPFail, match="no QNNExecutionProvider"):
        ours.InferenceSession(MODEL, providers=["QNNExecutionProvider"])
    with pytest.warns(UserWarning, match="no QNNExecutionProvider"):
        session = ours.InferenceSession(MODEL, providers=["QNNExecutionProvider", CPU], provider_options=[{}, {}])
    assert session.get_providers() == [CPU]


def test_what_corten_lacks_is_refused():
    session, options = ours.InferenceSession(MODEL), ours.SessionOptions
    for words, fail in [
        ("enable_profiling", lambda: ours.InferenceSession(MODEL, options(enable_profiling=True))),
        ("optimized_model_filepath", lambda: ours.InferenceSession(MODEL, options(optimized_model_filepath="o.onnx"))),
        ("ep.context_enable", lambda: options().add_session_config_entry("ep.context_enable", "1")),
        ("weights", lambda: options().add_initializer("w", A)),
        ("custom operators", lambda: options().register_custom_ops_library("ops.so")),
        ("LoRA", lambda: ours.RunOptions().add_active_adapter(None)),
        ('"cuda"', lambda: session.io_binding().bind_input("a", "cuda", 0, np.float32, [2, 3], 64)),
    ]:
        with pytest.raises(errors.NotImplemented, match=words):
            fail()
    with pytest.raises(ImportError):
        from corten.onnxruntime import ModelCompiler  # noqa: F401
