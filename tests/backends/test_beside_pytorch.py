"""An NVIDIA card that Corten shares with PyTorch. Some of these take all of its memory, so run them alone."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from cases import LAYERS, encoder
from nets import BACKENDS, Net, assert_alike, build, check, on_each_gpu

import corten
from builders import echo

if "cuda" not in BACKENDS:
    pytest.skip("there is no NVIDIA card", allow_module_level=True)
torch = pytest.importorskip("torch")


def on_card(feeds):
    return {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}


def on_host(results):
    return {name: torch.from_dlpack(result).cpu().numpy() for name, result in results.items()}


def doubling(*shape):
    net = Net()
    return corten.load(net.finish(net.Mul(net.input(*shape), 2.0)), "cuda")


@pytest.mark.parametrize("precision", ["exact", "f16"])
def test_results_stay_on_the_card_and_belong_to_the_caller(precision):
    model, feeds = build(LAYERS["linear-wide"])
    loaded, reference = corten.load(model, "cuda", precision=precision), corten.load(model, "reference")
    calls = [{name: array + shift for name, array in feeds.items()} for shift in range(4)]
    inputs = [on_card(call) for call in calls]
    kept = [loaded.run(given) for given in inputs]
    del loaded, inputs
    gc.collect()
    for results, call in zip(kept, calls, strict=True):
        (result,) = results.values()
        assert (result.shape, result.dtype, result.__dlpack_device__()) == ((300, 520), np.float32, (2, 0))
        assert_alike(on_host(results), reference.run(call), precision)
        np.testing.assert_array_equal(result.numpy(), *on_host(results).values())


def test_a_run_that_returns_before_it_ends_still_reports_its_own_bad_index():
    model, feeds = build(encoder)
    loaded, reference = corten.load(model, "cuda"), corten.load(model, "reference")
    calls, kept = [{"input0": (feeds["input0"] + shift) % 50} for shift in range(5)], []
    for call in calls:
        kept.append(loaded.run(on_card(call)))
        with pytest.raises(corten.InputError, match="index 77 is outside"):
            loaded.run(on_card({"input0": np.full_like(call["input0"], 77)}))
    for results, call in zip(kept, calls, strict=True):
        assert_alike(on_host(results), reference.run(call))


def test_strided_and_misaligned_inputs():
    model, base = doubling(6, 10), torch.randn(200, device="cuda")
    for x in (base[:60].view(10, 6).T, base[1:61].view(6, 10), base[:120:2].view(6, 10)):
        assert torch.equal(torch.from_dlpack(*model.run({"input0": x}).values()), 2 * x)


def test_an_input_that_is_an_output_is_copied():
    net = Net()
    model, x = corten.load(net.finish(net.Identity(net.input(5))), "cuda"), torch.ones(5, device="cuda")
    torch.from_dlpack(*model.run({"input0": x}).values()).zero_()
    assert x.sum() == 5


@pytest.mark.parametrize("is_default", [True, False])
def test_streams_are_ordered_both_ways(is_default):
    model, busy = doubling(1 << 16), torch.randn(4096, 4096, device="cuda")
    x, sums = torch.zeros(1 << 16, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        for step in range(5):
            busy @ busy
            y = torch.from_dlpack(*model.run({"input0": x.fill_(step)}).values())
            busy @ busy
            sums.append(y.mean())
            del y
            model.run({"input0": np.full(1 << 16, -1, np.float32)})
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [0, 2, 4, 6, 8]


def test_other_backends_and_sizes_read_from_data_get_host_copies():
    net = Net()
    x = net.given(np.float32([0, 3, 0, 5]))
    model = net.finish([(net.NonZero(net.Relu(x)), "int64")])
    for backend in ("cpu", ["cuda", "cpu"]):
        (found,) = corten.load(model, backend).run(on_card(net.feeds)).values()
        assert torch.from_dlpack(found).tolist() == [[1, 3]]


@on_each_gpu
def test_running_out_of_memory_leaves_the_process_usable(backend):
    net = Net()
    x = net.given(net.normal(5), ["n"])
    model = corten.load(net.finish([net.Add(net.Unsqueeze(x, [1]), net.Add(x, float(n))) for n in range(3)]), backend)
    good, large = model.run(net.feeds), {"input0": np.ones(1 << 14, np.float32)}
    hoard = torch.empty(torch.cuda.mem_get_info()[0] - (3 << 29), dtype=torch.uint8, device="cuda")
    with pytest.raises(corten.OutOfMemoryError, match="out of memory"):
        model.run(large)
    np.testing.assert_equal(model.run(net.feeds), good)
    assert torch.cuda.mem_get_info()[0] > 1 << 30
    del hoard
    torch.cuda.empty_cache()
    assert [result[-1, -1] for result in model.run(large).values()] == [2, 3, 4]


@on_each_gpu
def test_the_cards_memory_stays_flat(backend):
    net, random = Net(), np.random.default_rng(0)
    x = net.given(net.normal(2, 4096), ["n", 4096])
    model = net.finish(net.Add(x, net.ReduceMax(net.Mul(x, net.normal(256, 1, 4096)), [0])))
    kept = corten.load(model, backend)

    def free_after(rounds):
        for _ in range(rounds):
            corten.load(model, backend).run({"input0": np.zeros((300, 4096), np.float32)})
            for rows in [600, *random.integers(2, 600, 8)]:
                kept.run({"input0": np.zeros((rows, 4096), np.float32)})
        return torch.cuda.mem_get_info()[0]

    assert free_after(40) - free_after(40) < 64 << 20


def test_a_tensor_over_four_gigabytes():
    net, x = Net(), torch.arange(2**31 - 2**20, dtype=torch.int32, device="cuda")
    backwards = net.Slice(net.given(np.zeros(2, np.int32), ["n"]), [-1], [-(2**62)], [0], [-1])
    model = corten.load(net.finish([(net.Add(backwards, "input0"), "int32")]), "cuda")
    assert torch.from_dlpack(*model.run({"input0": x}).values()).aminmax() == (len(x) - 1, len(x) - 1)
    with pytest.raises(corten.UnsupportedError, match="on a GPU it may have"):
        model.run({"input0": torch.empty(len(x) + 1, dtype=torch.int32, device="cuda")})


def test_the_hosts_context_and_stream_stay_current():
    driver = ctypes.CDLL("libcuda.so.1")

    def current():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def visit():
        before = current()
        check(*build(LAYERS["linear-odd"]), "cuda")
        return before, current()

    def in_a_context_of_its_own():
        own = ctypes.c_void_p()
        assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
        assert visit() == (own.value, own.value)
        return driver.cuCtxDestroy_v2(own)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(visit).result() == (None, None)
        assert thread.submit(in_a_context_of_its_own).result() == 0
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert len(set(visit())) == 1
        assert torch.cuda.current_stream() == stream


def test_a_graph_that_the_host_is_capturing_survives():
    graph, x, doomed = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda"), doubling(4)
    doomed.run({"input0": x})
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        x += 1
        del doomed
        thread.submit(check, *build(LAYERS["linear-odd"]), "cuda").result()
        x += 2
    graph.replay()
    assert x.tolist() == [3] * 4


def test_a_result_answers_each_request_of_dlpack():
    (result,) = doubling(3).run({"input0": torch.ones(3, device="cuda")}).values()
    assert np.from_dlpack(result, device="cpu").tolist() == [2, 2, 2]
    with pytest.raises(BufferError, match="can only be copied"):
        result.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="not a stream"):
        result.__dlpack__(stream=-2)
    torch.from_dlpack(result.__dlpack__(max_version=(1, 0), copy=True)).zero_()
    for stream in (None, -1, 1, 2):
        assert torch.from_dlpack(result.__dlpack__(stream=stream)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_tensors(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip(library)
    x = arrays.arange(12, dtype="float32").reshape(4, 3).T
    (result,) = doubling(3, 4).run({"input0": x}).values()
    assert isinstance(result, corten.DeviceArray)
    assert arrays.from_dlpack(result).tolist() == (2 * x).tolist()


def test_pytorchs_tensors_on_the_host():
    x = torch.arange(6.0).reshape(2, 3)
    model = corten.load(echo(ml_dtypes.bfloat16).SerializeToString())
    for given in (x.bfloat16(), x.bfloat16().T, x.bfloat16().pin_memory(), x.bfloat16().requires_grad_()):
        assert model.run({"x": given})["y"].tolist() == given.tolist()


def test_a_model_multiplies_large_activations():
    net = Net()
    a, b = (net.given(np.zeros((2, 2, 512), np.float16), ["n", "rows", 512]) for _ in range(2))
    scores = net.MatMul(a, net.Transpose(b, perm=[0, 2, 1]))
    model = corten.load(net.finish([(scores, "float16"), (net.MatMul(net.Tanh(scores), b), "float16")]), "cuda")
    for n, rows in [(8, 1000), (3, 77), (2, 5000)]:
        x, y = torch.randn(2, n, rows, 512, dtype=torch.half, device="cuda") / 4
        scores, mixed = map(torch.from_dlpack, model.run({"input0": x, "input1": y}).values())
        torch.testing.assert_close(scores, x @ y.mT, rtol=2e-3, atol=2e-3)
        torch.testing.assert_close(mixed, scores.tanh() @ y, rtol=1e-2, atol=5e-2)


def test_a_product_of_tensors_on_the_card_stays_there():
    a, b, c = (torch.randn(shape, device="cuda") for shape in [(3, 40, 70), (50, 70), (3, 40, 50)])
    result = torch.from_dlpack(corten.gemm(a, b, c, beta=2, trans_b=True, backend="cuda"))
    torch.testing.assert_close(result, a @ b.T + 2 * c, rtol=1e-4, atol=1e-4)
