"""ONNX's standard Backend API, for tools and test suites that are written against it. It needs the `onnx` package.

outputs = corten.onnx_backend.prepare(onnx.load("model.onnx")).run([array])
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import corten

_BACKENDS = {"CPU": "cpu", "CUDA": "cuda"}


class BackendRep(base.BackendRep):
    """A loaded model."""

    def __init__(self, model: corten.Model) -> None:
        self.model = model
        self._results = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a list in the model's input order, or one array. Index the result by position or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.model.inputs]
            if len(values) > len(names):
                raise corten.InputError(f"got {len(values)} inputs, but the model takes {names}")
            inputs = dict(zip(names, values, strict=False))
        results = self.model.run(inputs)
        return self._results(*(results[port.name] for port in self.model.outputs))


class Backend(base.Backend):
    """Keyword arguments go to `corten.load` if it knows them."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _BACKENDS.get(device.removesuffix(":0")) in corten.backends()

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except (corten.UnsupportedError, corten.BackendError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto | str | bytes, device: str = "CPU", **kwargs: Any) -> BackendRep:
        options = {name: kwargs[name] for name in ("backend", "threads", "precision") if name in kwargs}
        options.setdefault("backend", _BACKENDS.get(device.removesuffix(":0"), device))
        origin = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return BackendRep(corten.load(origin, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` names another."""
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
