"""A small network in each form that ONNX Runtime's quantiser writes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from nets import BACKENDS, build
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import corten


def network(net):
    x = net.Relu(net.conv(net.input(2, 3, 12, 12), 3, 8, (3, 3), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv(net.silu(net.conv(x, 8, 8, (3, 3), group=8, pads=[1] * 4)), 8, 8, (1, 1))
    return net.linear(net.Flatten(net.GlobalAveragePool(net.Add(x, branch))), 8, 20)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


FORMS = {
    "qdq-uint8": {"activation_type": QuantType.QUInt8, "per_channel": True},
    "qdq-int8": {"activation_type": QuantType.QInt8},
    "operators": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
    },
    "dynamic-uint8": {"weight_type": QuantType.QUInt8},
    "dynamic-int8": {"per_channel": True, "op_types_to_quantize": ["MatMul"]},
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_onnx_runtime(form, backend, tmp_path):
    (content, feeds), source, path = build(network), tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    model = onnx.load_from_string(content)
    model.ir_version = 10
    onnx.save(model, source)
    if form.startswith("dynamic"):
        quantization.quantize_dynamic(source, path, **FORMS[form])
    else:
        quantization.quantize_static(source, path, Samples(feeds), **FORMS[form])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,) = onnxruntime.InferenceSession(path, options).run(None, feeds)

    loaded = corten.load(path, backend)
    (got,) = loaded.run(feeds).values()
    assert np.abs(got - want).max() <= 2 * np.ptp(want) / 255
    if backend == "cpu":
        steps = [step.description for step in loaded.steps()]
        products = [step for step in steps if any(word in step for word in ["matmul", "conv", "depthwise"])]
        assert all(step.startswith("integer") for step in products[-1 if form == "dynamic-int8" else 0 :]), steps
