"""Every case on every backend."""

import os
from functools import partial

import numpy as np
import pytest
from cases import LAYERS, OTHERS, detector, encoder, many_tiles
from nets import BACKENDS, GPUS, assert_alike, build, check, on_each_gpu
from oracles import load, run
from random_graphs import Builder

import corten
from builders import assert_close


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_exact(name, backend):
    check(*build((LAYERS | OTHERS)[name]), backend)


# Without tensor cores the kernels are the exact ones, and a few cases cover how they store.
FEW = ["squeeze_and_excite", "attention-masked", "mask_beyond_half_range"]
IN_16_BITS = [(name, backend) for backend in GPUS for name in (LAYERS if backend.startswith("cuda") else FEW)]


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(("name", "backend"), IN_16_BITS)
def test_in_16_bits(name, precision, backend):
    check(*build(LAYERS[name]), backend, precision)


@pytest.mark.parametrize("backend", [name for name in GPUS if name.startswith("cuda")])
def test_blocks_that_take_many_tiles(backend):
    """The reference would take minutes, so the CPU is the judge."""
    model, feeds = build(many_tiles)
    results = corten.load(model, backend, precision="f16").run(feeds)
    assert_alike(results, corten.load(model).run(feeds), "f16")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["exact", "f16"])
@pytest.mark.parametrize(
    ("case", "sizes"),
    [(encoder, [(3, 64), (5, 131), (40, 110), (2, 19)]), (detector, [(3, 33, 18), (9, 50, 47), (2, 20, 27)])],
    ids=["encoder", "detector"],
)
def test_new_sizes_need_no_new_kernels(case, sizes, precision, backend, cache):
    model, feeds = build(case)
    loaded, reference = check(model, feeds, backend, precision), corten.load(model, "reference")
    compiled = set(cache.glob("kernels/*"))
    for size in sizes:
        _, feeds = build(partial(lambda size, net: case(net, *size), size))
        assert_alike(loaded.run(feeds), reference.run(feeds), precision)
    assert set(cache.glob("kernels/*")) == compiled


@on_each_gpu
def test_a_model_of_halves_gets_exact_functions(backend):
    """A rough GELU or SiLU is near its value by the measure of its argument, but not of its own small tail."""

    def tails(net):
        x = net.given(np.linspace(-4, 0, 33).astype(np.float16))
        return [(net.Gelu(x), "float16"), (net.silu(net.Add(x, x)), "float16")]

    model, feeds = build(tails)
    results, expected = (list(corten.load(model, name).run(feeds).values()) for name in (backend, "reference"))
    np.testing.assert_allclose(results, expected, rtol=2e-3)


@on_each_gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("CORTEN_RANDOM_GPU_GRAPHS", "4"))))
def test_random_graph(seed, backend):
    model, calls = Builder(seed).build()
    loaded = load(model, [backend, "cpu"])
    for feeds in calls:
        assert_close(loaded.run(feeds).values(), run(model, feeds, "reference"), 2e-4)
