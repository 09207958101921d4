"""The graphs of small models, saved by the installed package, which must have this checkout's IR."""

from seeding import ROOT, keep  # isort: skip

import contextlib

import numpy as np
from flatbuffer_models import Graph, serialize
from operator_cases import CASES
from random_graphs import Builder
from small_graphs import accumulator, loop

import corten
from saved_files import CONSTANTS, GRAPHS, MODEL, body, sections


def example(port):
    """As the fuzz target's first call."""
    shape = [size if isinstance(size, int) else 2 for size in port.shape]
    return ((np.arange(np.prod(shape, dtype=int)) + 1) % 2).astype(port.dtype).reshape(shape)


def parts(content):
    with contextlib.suppress(corten.Error):
        model = corten.load(content, threads=1)
        for _ in range(2):
            model.run({port.name: example(port) for port in model.inputs})
        file = model.to_bytes()
        graphs, constants, source = (file[sections(file)[kind][1]] for kind in (GRAPHS, CONSTANTS, MODEL))
        yield graphs + b"\nconstants\n" + constants + b"\nmodel\n" + source


models = [loop(1), accumulator(), *(serialize(Graph([case.node])) for case in CASES)]
models += [Builder(seed).build()[0].SerializeToString() for seed in range(300)]
keep((part for model in models for part in parts(model)), largest=6000)
keep(body(path.read_bytes()) for path in (ROOT / "crates/corten/tests/files").iterdir())
