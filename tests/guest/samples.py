"""A model of each format, with inputs."""

import corten
from builders import EXAMPLE
from shared_data import shared

FORMATS = {
    "onnx": lambda: EXAMPLE / "model.onnx",
    "tflite": lambda: shared("tflite/tiny_vww_int8.tflite"),
    "paddle": lambda: shared("paddle/pplcnet_x0_25_textline_ori"),
    "lc0": lambda: shared("lc0/synthetic/attn_smolgen.pb.gz"),
}


def inputs_for(model, batch=1):
    """The first axis has this size, if it is open."""
    shapes = {port.name: [batch, *port.shape[1:]] for port in model.inputs if not isinstance(port.shape[0], int)}
    return corten.tools.make_inputs(model, shape=shapes)


def bits(results):
    return [array.tobytes() for array in results.values()]
