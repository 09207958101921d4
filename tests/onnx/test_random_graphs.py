"""Rewrites, kernels and reused plans give what the plain loops give on a graph that is lowered afresh."""

import os
import sys
from pathlib import Path

import pytest
from oracles import load, parsed, run
from random_graphs import Builder

from builders import assert_close, execute, save


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORTEN_RANDOM_GRAPHS", "300"))))
def test_random_graph(seed):
    model, calls = Builder(seed).build()
    reused = load(model)
    for feeds in [*calls, calls[0]]:
        assert_close(reused.run(feeds).values(), run(model, feeds, "reference"), 2e-4)


SOAK = """
import sys, numpy as np, corten
model, rng = corten.load(sys.argv[1]), np.random.default_rng(0)
for call in range(10_000):
    model.run({"x": rng.standard_normal((1, 4, *rng.integers(2, [200, 20])), dtype=np.float32)})
    if call % 2000 == 1999:
        print(open("/proc/self/statm").read().split()[1])
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the resident size as Linux gives it")
def test_memory_stays_flat_over_random_shapes(tmp_path):
    """The scan needs a plan for each width, so plans are made and dropped all the time too."""
    model = parsed("""
        g (float[1, 4, H, W] x) => (int64[4, N] found, float[1, 4, H] sums) {
            shape = Constant <value_ints = [4, 4, 3, 3]> ()
            w = ConstantOfShape <value = float[1] {0.1}> (shape)
            c = Conv <pads = [1, 1, 1, 1]> (x, w)
            r = Relu (c)
            found = NonZero (r)
            axes = Constant <value_ints = [3]> ()
            first = ReduceMax <keepdims = 0> (x, axes)
            sums = Scan (first, x) <
                num_scan_inputs = 1, scan_input_axes = [3],
                body = b (float[1, 4, H] a, float[1, 4, H] v) => (float[1, 4, H] s) { s = Add (a, v) }
            >
        }""")
    done = execute(sys.executable, "-c", SOAK, save(model, tmp_path / "model.onnx"))
    first, *_, last = (int(pages) * os.sysconf("SC_PAGE_SIZE") for pages in done.stdout.split())
    assert last - first < 4 << 20
