"""Random models that are valid for several input sizes at once.

A shape is an array `[rank, CALLS]`: each axis has one size for each of the calls that the model will get.
"""

from dataclasses import dataclass

import numpy as np
from onnx import helper
from oracles import f32, i64, model_of

CALLS = 5


@dataclass
class Tensor:
    name: str
    shape: np.ndarray

    @property
    def rank(self):
        return len(self.shape)

    def fixed(self, axis):
        """The size of `axis` if no call changes it, else 0."""
        return int(self.shape[axis, 0]) if np.ptp(self.shape[axis]) == 0 else 0


class Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.tensors = [], {}, []
        sizes = [self.rng.integers(1, most, CALLS) for most in (3, 9, 12)]
        shape = np.stack([sizes[0], np.full(CALLS, self.pick([1, 3, 4, 8, 16, 24])), *sizes[1:]])
        self.inputs = [Tensor("a", shape), Tensor("b", self.pick([shape, shape[:3], shape[[0, 2, 1]]]))]
        self.tensors += self.inputs

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def constant(self, array):
        self.constants[f"c{len(self.constants)}"] = np.asarray(array)
        return f"c{len(self.constants) - 1}"

    def weights(self, *shape, scale=1.0):
        return self.constant(f32(self.rng.standard_normal(shape) * scale))

    def node(self, operator, *inputs, **attributes):
        names = [x.name if isinstance(x, Tensor) else x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return f"v{len(self.nodes) - 1}"

    def keep(self, name, shape):
        self.tensors.append(Tensor(name, np.array(shape).reshape(-1, CALLS)))
        return self.tensors[-1]

    def axis(self, x):
        return int(self.rng.integers(x.rank))

    def partner(self, fits):
        return self.pick([other for other in self.tensors if fits(other)])

    def activation(self, x):
        name = self.pick(["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Gelu", "HardSwish", "Softplus", "LeakyRelu"])
        y = self.keep(self.node(name, x), x.shape)
        if name == "Sigmoid":
            self.keep(self.node("Mul", x, y), x.shape)

    def with_constant(self, x):
        shape = [self.pick([1, x.fixed(axis) or 1]) for axis in range(self.rng.integers(x.rank + 1), x.rank)]
        operands = [x, self.weights(*shape)][:: self.pick([1, -1])]
        self.keep(self.node(self.pick(["Add", "Sub", "Mul", "Max", "Min"]), *operands), x.shape)

    def binary(self, x):
        def aligned(other):
            return x.shape[x.rank - other.rank :]

        y = self.partner(lambda y: y.rank <= x.rank and ((y.shape == aligned(y)) | (y.shape == 1)).all())
        self.keep(self.node(self.pick(["Add", "Sub", "Mul", "Max"]), *[x, y][:: self.pick([1, -1])]), x.shape)

    def transpose(self, x):
        order = self.rng.permutation(x.rank)
        self.keep(self.node("Transpose", x, perm=order.tolist()), x.shape[order])

    def reshape(self, x):
        axis = self.axis(x)
        before, after = self.node("Shape", x, end=axis), x.shape[axis + 1 :]
        if x.rank > 1 and axis + 1 < x.rank and self.pick([True, False]):
            target = self.node("Concat", before, i64([-1]), self.node("Shape", x, start=axis + 2), axis=0)
            self.keep(self.node("Reshape", x, target), [*x.shape[:axis], x.shape[axis] * after[0], *after[1:]])
        elif x.rank < 5:
            parts = self.pick([parts for parts in (1, 2, 3, 4) if (x.shape[axis] % parts == 0).all()])
            target = self.node("Concat", before, i64([parts, -1]), self.node("Shape", x, start=axis + 1), axis=0)
            shape = [*x.shape[:axis], np.full(CALLS, parts), x.shape[axis] // parts, *after]
            self.keep(self.node("Reshape", x, target), shape)

    def resized(self, name, x, axis, sizes):
        shape = x.shape.copy()
        shape[axis] = sizes
        return self.keep(name, shape)

    def slice(self, x):
        axis, step = self.axis(x), self.pick([1, 1, 2, 3, -1, -2])
        start, end = self.pick([(0, 2**62), (0, 3), (-3, 99), (1, 99)] if step > 0 else [(-1, -(2**63)), (4, -99)])
        sizes = [len(range(size)[start:end:step]) for size in x.shape[axis]]
        if min(sizes) > 0:
            self.resized(self.node("Slice", x, *(i64([value]) for value in (start, end, axis, step))), x, axis, sizes)

    def concat(self, x):
        axis = self.axis(x)
        y = self.partner(lambda y: y.rank == x.rank and (np.delete(y.shape - x.shape, axis, 0) == 0).all())
        self.resized(self.node("Concat", x, y, axis=axis), x, axis, x.shape[axis] + y.shape[axis])

    def pad(self, x):
        axis, pads, mode = self.axis(x), self.rng.integers(0, 3, 2), self.pick(["constant", "edge", "wrap", "reflect"])
        self.resized(self.node("Pad", x, pads, "", i64([axis]), mode=mode), x, axis, x.shape[axis] + pads.sum())

    def gather(self, x):
        axis = self.axis(x)
        indices = self.rng.integers(-x.shape[axis].min(), x.shape[axis].min(), self.pick([1, 4]))
        self.resized(self.node("Gather", x, indices, axis=axis), x, axis, len(indices))

    def tile(self, x):
        times = np.where(np.arange(x.rank) == self.axis(x), 2, 1)
        self.keep(self.node("Tile", x, times), x.shape * times[:, None])

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        name = self.pick(["ReduceMean", "ReduceMax", "ReduceSum", "ReduceLogSumExp", "ReduceL2"])
        self.resized(self.node(name, x, i64(axes)), x, axes, 1)

    def along_axis(self, x):
        name = self.pick(["Softmax", "LogSoftmax", "CumSum"])
        axis = self.axis(x)
        self.keep(self.node(name, x, i64(axis)) if name == "CumSum" else self.node(name, x, axis=axis), x.shape)

    def spelled_out_norm(self, x):
        axis = self.axis(x)
        if self.pick([True, False]):
            mean = self.resized(self.node("ReduceMean", x, i64([axis])), x, axis, 1)
            x = self.keep(self.node("Sub", x, mean), x.shape)
        variance = self.node("ReduceMean", self.node("Pow", x, f32(2)), i64([axis]))
        spread = self.resized(self.node("Sqrt", self.node("Add", variance, f32(0.1))), x, axis, 1)
        self.keep(self.node("Div", x, spread), x.shape)

    def linear(self, x):
        if depth := x.fixed(-1):
            width = self.pick([1, 5, 16, 40])
            self.with_constant(
                self.resized(self.node("MatMul", x, self.weights(depth, width, scale=0.3)), x, -1, width)
            )

    def attention(self, x):
        if x.rank in (3, 4) and x.shape[-2].max() < 40:
            q = self.keep(self.node("Tanh", x), x.shape)
            keys = self.node("Transpose", q, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            scores = self.resized(self.node("MatMul", q, keys), x, -1, x.shape[-2])
            self.pick([self.with_constant, self.binary])(scores)
            weights = self.keep(self.node("Softmax", self.tensors[-1]), scores.shape)
            self.keep(self.node("MatMul", weights, x), x.shape)

    def window(self, x):
        if x.rank not in (3, 4) or not (channels := x.fixed(1)):
            return
        space, name = x.rank - 2, self.pick(["Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        size, stride, groups = self.pick([1, 3, 3, 5]), self.pick([1, 1, 2]), self.pick([1, 1, channels])
        options = {"kernel_shape": [size] * space, "strides": [stride] * space, "pads": [size // 2] * 2 * space}
        shape, inputs = x.shape.copy(), []
        shape[2:] = (shape[2:] - 1) * stride + 1 if name == "ConvTranspose" else (shape[2:] - 1) // stride + 1
        if "Conv" in name:
            shape[1] = filters = groups * self.pick([1, 2] if groups > 1 else [3, 16, 32])
            leading = (filters, channels // groups) if name == "Conv" else (channels, filters // groups)
            inputs = [self.weights(*leading, *[size] * space, scale=0.3 / size), self.weights(filters)]
            options["group"] = groups
        y = self.keep(self.node(name, x, *inputs, **options), shape)
        if self.pick([True, False]):
            statistics = [self.weights(y.fixed(1)) for _ in range(3)] + [np.ones(y.fixed(1), np.float32)]
            self.keep(self.node("BatchNormalization", y, *statistics), shape)

    def resize(self, x):
        axis, mode = self.axis(x), self.pick(["nearest", "linear", "cubic"])
        self.resized(self.node("Resize", x, "", f32([2]), axes=[axis], mode=mode), x, axis, x.shape[axis] * 2)

    def sized_by_data(self, x):
        """Adds the sum of an input's large elements, of which each call has a different number."""
        flat = self.node("Reshape", self.pick(self.inputs), i64([-1]))
        large = self.node("Compress", flat, self.node("Greater", flat, f32(2)))
        self.keep(self.node("Add", x, self.node("ReduceSum", self.node("Sin", large))), x.shape)

    def build(self):
        """The model, which gives some of its inner values too, and the feeds of each call."""
        steps = [self.activation, self.with_constant, self.binary, self.transpose, self.reshape, self.window] * 2
        steps += [self.slice, self.concat, self.pad, self.gather, self.tile, self.reduce, self.along_axis, self.linear]
        steps += [self.spelled_out_norm, self.attention, self.resize, self.sized_by_data]
        wanted = self.rng.integers(6, 24)
        while len(self.tensors) < wanted:
            small = [x for x in self.tensors if x.shape.prod(0).max() < 4000 or x.name in "ab"]
            self.pick(steps)(small[-1] if self.rng.random() < 0.7 else self.pick(small))
        outputs = [x.name for x in self.tensors[2:-1] if self.rng.random() < 0.15] + [self.tensors[-1].name]
        calls = [
            {x.name: f32(self.rng.standard_normal(x.shape[:, call])) for x in self.inputs} for call in range(CALLS)
        ]
        model = model_of(self.nodes, calls[0], outputs, self.constants)
        for x, declared in zip(self.inputs, model.graph.input, strict=True):
            for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
                if x.fixed(axis) and self.rng.random() < 0.8:
                    dim.dim_value = x.fixed(axis)
        return model, calls
