"""NVIDIA's assembler accepts the kernels for cards that need not be here."""

import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cases import LAYERS, OTHERS, detector, encoder, many_tiles
from nets import build

import corten

FOLDERS = [str(Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")), os.environ["PATH"]]
PTXAS = shutil.which("ptxas", path=os.pathsep.join(FOLDERS))


def of_activations(net):
    """Both operands come by the copy engine, in either order."""
    a, b = (net.given(np.zeros((9, 1024, 1024), np.float16)) for _ in range(2))
    return [(net.MatMul(a, right), "float16") for right in (b, net.Transpose(b, perm=[0, 2, 1]))]


@pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed: pip install nvidia-cuda-nvcc")
@pytest.mark.parametrize(
    ("architecture", "precision", "cases"),
    [
        ("90a", "f16", [*LAYERS.values(), many_tiles, of_activations, encoder, detector]),
        ("90a", "exact", [*OTHERS.values(), encoder]),
        ("80", "bf16", [encoder, detector, LAYERS["squeeze_and_excite"]]),
        ("75", "bf16", [encoder, OTHERS["half_model"]]),
    ],
    ids=["hopper-f16", "hopper-exact", "ampere", "turing"],
)
def test_kernels_assemble(architecture, precision, cases, cache):
    for model, feeds in map(build, cases):
        with pytest.raises(corten.BackendError, match="only writes kernels"):
            corten.load(model, f"ptx:{architecture[:2]}", precision=precision).run(feeds)

    def complaints(path):
        command = [PTXAS, f"--gpu-name=sm_{architecture}", path, "--output-file", path.with_suffix(".cubin")]
        return subprocess.run(command, capture_output=True, text=True).stderr

    sources = list(cache.glob("ptx/*.ptx"))
    assert len(sources) >= len(cases)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert "".join(pool.map(complaints, sources)) == ""
