"""The cache only saves time, whatever happens to it."""

import os

import pytest
from cases import LAYERS
from nets import GPUS, build, check, on_each_gpu, printed_by, start

from builders import call

RUN = """
from cases import LAYERS
check(*build(LAYERS["norms-short"]), backend)
"""


@on_each_gpu
def test_cached_kernels_are_reused_and_damaged_ones_rebuilt(backend, cache):
    model, feeds = build(LAYERS["norms-short"])
    check(model, feeds, backend)
    written = {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}
    check(model, feeds, backend)
    assert written == {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}

    cut, flipped, *_ = written
    cut.write_bytes(cut.read_bytes()[:20])
    damaged = flipped.read_bytes()[:-200] + bytes(range(200))
    flipped.write_bytes(damaged)
    check(model, feeds, backend)
    assert cut.stat().st_size > 20
    assert flipped.read_bytes() != damaged


@on_each_gpu
def test_a_cache_that_cannot_be_written_is_done_without_and_no_search_starts(backend, cache, tmp_path):
    cache.write_text("a file, where a folder should be")
    model, feeds = build(LAYERS["norms-short"])
    check(model, feeds, backend)
    (tmp_path / "model.onnx").write_bytes(model)
    for subject in ([tmp_path / "model.onnx"], ["gemm", "64x64x64"]):
        done = call("tune", *subject, "-b", backend, "--seconds", 3600, status=1, env=os.environ)
        assert b"cannot write to the cache" in done.stderr


@pytest.mark.parametrize("backend", [name for name in GPUS if not name.startswith("opencl")])
def test_a_write_that_fails_halfway_leaves_nothing(backend, cache):
    """Drivers need files of their own: lavapipe to start, and PoCL for each kernel."""
    pytest.importorskip("resource")
    fill_disk = """
import resource, shutil
shutil.rmtree(os.environ["CORTEN_CACHE"])
resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
"""
    printed_by(start(RUN + fill_disk + RUN, backend))
    assert list((cache / "kernels").iterdir()) == []


@on_each_gpu
def test_processes_fill_one_cache_together(backend, cache):
    for process in [start(RUN, backend) for _ in range(3)]:
        printed_by(process)
    written = {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}
    check(*build(LAYERS["norms-short"]), backend)
    assert written == {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}
    assert len(written) == 2
