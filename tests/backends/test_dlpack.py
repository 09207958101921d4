"""Tensors that stay on an NVIDIA card, with PyTorch as the other library."""

import gc

import numpy as np
import pytest
from cases import LAYERS
from nets import BACKENDS, Net, assert_alike, build

import corten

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


def test_running_out_of_memory_leaves_the_process_usable():
    model, x = doubling(1 << 28), torch.ones(1 << 28, device="cuda")
    hoard = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 29), dtype=torch.uint8, device="cuda")
    with pytest.raises(corten.OutOfMemoryError, match="GPU is out of memory"):
        model.run({"input0": x})
    del hoard
    torch.cuda.empty_cache()
    assert torch.from_dlpack(*model.run({"input0": x}).values()).min() == 2


def test_a_product_of_tensors_on_the_card_stays_there():
    a, b, c = (torch.randn(shape, device="cuda") for shape in [(3, 40, 70), (50, 70), (3, 40, 50)])
    result = torch.from_dlpack(corten.gemm(a, b, c, beta=2, trans_b=True, backend="cuda"))
    torch.testing.assert_close(result, a @ b.T + 2 * c, rtol=1e-4, atol=1e-4)
