"""Published models against LiteRT. CORTEN_TEST_DATA holds them; CORTEN_TFLITE_MODELS may name a folder of more."""

import numpy as np
import pytest
from flatbuffer_models import BUILTIN, REFERENCE, XNNPACK, litert, run
from published import MODELS, sample

import corten
from builders import assert_close

pytestmark = pytest.mark.skipif(not MODELS, reason="CORTEN_TEST_DATA is not set")


def distance(got, want):
    """The largest difference in any call and output, as a share of that output's largest value."""
    pairs = [(np.float64(a), np.float64(b)) for call in zip(got, want, strict=True) for a, b in zip(*call, strict=True)]
    return max(np.abs(a - b).max() / np.abs(b).max(initial=1e-3) for a, b in pairs)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_agrees_with_litert(path):
    model, rng, content = corten.load(path), np.random.default_rng(0), path.read_bytes()
    calls = [[sample(port, rng) for port in model.inputs] for _ in range(4 if model.is_stateful else 1)]
    got, answers = [run(model, call) for call in calls], []
    model.reset()
    assert_close(run(model, calls[0]), got[0], share=0)
    if "Landmarks2TransformMatrix" in model.operators:  # LiteRT cannot run it
        answers.append([run(corten.load(path, backend="reference"), calls[0])])
    else:
        kernel_sets = [XNNPACK] if "Convolution2DTransposeBias" in model.operators else [REFERENCE, BUILTIN, XNNPACK]
        answers += [litert(content, calls, kernels) for kernels in kernel_sets]

    # Each flip of a last bit grows from layer to layer, so a quantised model has no single right answer.
    own_spread = max(distance(other, answers[0]) for other in answers)
    # Where XNNPACK is the only judge, it is itself up to 2.1e-4 from sums in float64.
    float_limit = 3e-4 if "Convolution2DTransposeBias" in model.operators else 2e-4
    is_quantized = any(port.dtype.kind != "f" for port in model.inputs) or "dynrange" in path.stem
    assert distance(got, answers[0]) <= (max(2 * own_spread, 0.04) if is_quantized else max(own_spread, float_limit))

    if model.inputs[0].dtype.itemsize == 1 and not model.is_stateful:
        # Boxes are decoded in floats.
        share = 1e-6 if "TFLite_Detection_PostProcess" in model.operators else 0
        assert_close(run(corten.load(path, backend="reference"), calls[0]), answers[0][0], share=share)
