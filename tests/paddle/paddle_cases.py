"""Small models that cover the operators. Run by a Python that has Paddle, this saves each with Paddle's answers."""

import sys
from pathlib import Path

import numpy as np

# Each is the source of a function of `x`, which is float32 [2, 4, 7, 6], and of the layer's weights.
CASES = {
    "activations": "[f(x * 4)"
    " for f in (F.elu, F.gelu, F.hardsigmoid, F.hardswish, F.leaky_relu, F.mish, F.relu,"
    " F.relu6, F.selu, F.sigmoid, F.softplus, F.softsign, F.swish, F.silu, F.tanh)]"
    " + [F.gelu(x, True), F.softplus(x, 2, 1), F.leaky_relu(x, 0.3), F.hardsigmoid(x, 0.2), F.prelu(x, bias),"
    " F.prelu(x, bias[:1]), F.prelu(last(x), bias, 'NHWC'),"
    " F.dropout(x, 0.3, training=False, mode='downscale_in_infer')]",
    "arithmetic": "[f(x) for f in (P.abs, P.ceil, P.cos, P.erf, P.exp, P.floor, P.sin, P.square, P.reciprocal)]"
    " + [f(x.abs()) for f in (P.log, P.sqrt, P.rsqrt)] + [f(x.abs(), x[0, 0] + 5)"
    " for f in (P.add, P.subtract, P.multiply, P.divide, P.maximum, P.minimum, P.pow)] + [x**3, x.clip(-0.5),"
    " x.clip(max=float('inf')), P.scale(x, 2, 3, False), P.where(x > 0, x, x * 2)]",
    "integers": "[f(whole(x), whole(x[:, :1]).abs() + 1).cast('float32')"
    " for f in (P.floor_divide, P.remainder, P.equal,"
    " P.not_equal, P.less_than, P.less_equal, P.greater_than, P.greater_equal, P.bitwise_and, P.bitwise_or)]"
    " + [whole(x).clip(min=0), ((x > 0) & ~(x > 1)).sum(1), P.logical_or(x > 1, P.logical_not(x > -1)).cast('int32')]",
    "products": "[P.matmul(x, x, transpose_y=True), P.matmul(x, x[0], True), x @ x[0, 0, 0],"
    " P.bmm(x[0], last(x)[0, :4])]",
    "constants": "[P.arange(P.shape(x)[0] * 3), P.arange(0.5, 3.0, 0.5), P.full([P.shape(x)[0], 3], 2.5),"
    " P.ones_like(x), x[0, 0, 0, :3] + P.to_tensor([1.0, float('-inf'), 3.0]), F.one_hot(x.argmax(1), 5),"
    " P.full([2], 2**40 + 1, 'int64')]",
    "shapes": "[x.reshape([0, -1, 3]), x.flatten(1, 2), x[:, :1].squeeze([1, 2]), x.unsqueeze([0, -1]), x.flip([1, 3]),"
    " x[:, :1].expand([3, -1, 5, -1, -1]), x[0].tile([2, 1, 1, 2]), P.stack([x, -x], 2), P.concat([x, x[:, :1]], 1),"
    " *P.split(x, [2, -1, 1], 2), *P.split(x, 2, -1), *P.unbind(x, 1), F.channel_shuffle(x, 2),"
    " F.pixel_shuffle(x, 2)]",
    "padding": "[F.pad(x, [1, 2, 3, 0], mode, 1.5) for mode in ('constant', 'reflect', 'replicate', 'circular')]"
    " + [F.pad(x, [0, 1, 1, 0, 2, 0, 0, 3], value=2.0), F.pad(last(x), [1, 2, 3, 0], data_format='NHWC')]",
    "indexing": "[x[:, -1], x[1:, :, 5:0:-2, ::4], x[:, ::-1], P.gather(x, x[0, 0].argmax(1), 3), P.nonzero(x > 1),"
    " P.index_select(x, x[0, 0].argmin(1), 2), P.gather_nd(x, P.nonzero(x[0] > 1)[:, :1] % 2),"
    " F.embedding(x.argmax(1), x[0, 0], 2), put(x, np.s_[:, 1], x[:, 2] * 2), put(x, np.s_[:, 1:3, ::2], 7.0),"
    " put(x, np.s_[:, -1, None, 2], x[0, 0, 0])]",
    "reductions": "[f(x, *how) for f in (P.mean, P.max, P.min, P.prod) for how in ([], [1], [[0, -1], True])]"
    " + [x.sum([1, 2]), x.argmax(), x.argmin(2, True, 'int32'), x.cumsum(2), x.cumsum(), *x.topk(3, 2, False),"
    " (x > 0).all(1).cast('int32'), (x > 0).any(-1).cast('int32')]",
    "convolution": "[F.conv2d(x, kernel, bias, 2, 'SAME'), F.conv2d(x, kernel, None, 1, [1, 0, 2, 1], 2),"
    " F.conv2d(last(x), kernel[:, :2], None, 1, 'VALID', 1, 2, 'NHWC'),"
    " F.conv2d(x, kernel[:, :1], None, 2, 1, groups=4), F.conv1d(x[:, :, 0], kernel[:, :, 0]),"
    " F.conv3d(x[:, :, None], kernel[:, :, None], padding=1), F.conv2d_transpose(x, kernel, bias, 2, 1, 1),"
    " F.conv2d_transpose(x, kernel, None, 3, output_size=[22, 19]),"
    " F.conv2d_transpose(x, kernel[:, :1], None, 2, groups=4)]",
    "pooling": "[F.max_pool2d(x, 3, 2, pad, ceil_mode=up) for pad in (0, 1) for up in (False, True)]"
    " + [F.avg_pool2d(x, 3, 2, 1, up, exclusive) for up in (False, True) for exclusive in (False, True)]"
    " + [F.adaptive_avg_pool2d(x, size) for size in (1, [3, 3], [9, 4])]"
    " + [F.max_pool2d(last(x), 2, 2, 'SAME', data_format='NHWC'), F.avg_pool2d(x, [8, 2], [8, 2])]",
    "resizing": "[F.interpolate(x, *size, mode=mode) for mode in ('nearest', 'bilinear', 'bicubic')"
    " for size in ([[10, 4]], [None, 2], [None, [1.5, 0.7]], [[1, 1]], [P.shape(x)[2:] + 3])]"
    " + [F.interpolate(x, [9, 11], mode='bilinear', align_corners=corners, align_mode=1)"
    " for corners in (False, True)] + [F.grid_sample(x, last(x[:, :2]), mode, beyond, corners)"
    " for mode in ('bilinear', 'nearest') for beyond in ('zeros', 'border', 'reflection')"
    " for corners in (False, True)]",
    "norms": "[F.batch_norm(x, bias, bias.abs(), -bias, bias * 2), F.layer_norm(x, [7, 6], x[0, 0].flatten()),"
    " F.batch_norm(last(x), bias, bias.abs(), -bias, bias, data_format='NHWC'), F.softmax(x, 1), F.log_softmax(x),"
    " P.nn.GroupNorm(2, 4, 1e-3)(x), F.instance_norm(x, weight=bias, bias=-bias)]",
    "boxes": "[*suppress(x, 0.1, -1, -1, 0.3, True, -1), *suppress(x, 0.2, 20, 9, 0.1, False, 0),"
    " *suppress(x, 99.0, 5, 5, 0.5, True, -1)]",
    "control": "[*loop(x), *loop(x * 9), *loop(x * 999)]",
}


def last(x):
    return x.transpose([0, 2, 3, 1])


def whole(x):
    return (x * 9).cast("int64")


def put(x, where, value):
    return P.static.setitem(x * 1.5, where, value)


def suppress(x, least_score, considered, most, overlap, normalized, background):
    points = last(x).reshape([0, 42, 4])
    boxes, scores = P.concat([points[..., :2], points[..., :2] + points[..., 2:].abs() * 3], 2), x.flatten(2)
    settings = {"score_threshold": least_score, "nms_top_k": considered, "keep_top_k": most, "nms_threshold": overlap}
    settings |= {"normalized": normalized, "nms_eta": 1.0, "background_label": background}
    if P.framework.in_pir_mode():
        return P._C_ops.multiclass_nms3(boxes, scores, None, *settings.values())
    helper, kinds = P.base.layer_helper.LayerHelper("nms"), {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    results = {role: helper.create_variable_for_type_inference(kind) for role, kind in kinds.items()}
    helper.append_op(
        type="multiclass_nms3", inputs={"BBoxes": boxes, "Scores": scores}, outputs=results, attrs=settings
    )
    return results.values()


def loop(x):
    def step(x, rounds):
        return P.static.nn.cond(x.max() > 20, lambda: x * 2, lambda: x * 3 + 1), rounds + 1

    return P.static.nn.while_loop(lambda x, _: x.max() < 500, step, [x * 1.5, P.zeros([1], "int64")])


def save(folder, source):
    random, program, start = np.random.default_rng(0), P.static.Program(), P.static.Program()
    with P.static.program_guard(program, start):
        x, names = P.static.data("x", [-1, 4, 7, 6]), {"F": P.nn.functional}
        for name, shape in {"bias": [4], "kernel": [4, 4, 3, 3]}.items():
            values = P.nn.initializer.Assign(random.standard_normal(shape, np.float32))
            names[name] = P.create_parameter(shape, "float32", default_initializer=values)
        outputs = [output.clone() for output in eval(source, globals() | names | {"x": x})]
    executor, feeds = P.static.Executor(), {"x": random.standard_normal((2, 4, 7, 6), np.float32)}
    executor.run(start)
    answers = executor.run(program, feeds, outputs)
    P.static.save_inference_model(str(folder / "model"), [x], outputs, executor, program=program)
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "answers.npz", *answers)


if __name__ == "__main__":
    import paddle as P

    P.enable_static()
    for name, source in CASES.items():
        save(Path(sys.argv[1], name), source)
