"""Each layer against Arm NN 23.08, and the commonest against ONNX Runtime too, which CI has."""

import numpy as np
import onnxruntime
import pytest
from armnn_files import SCALE, Case, answers, byte, ints, real, serialize
from onnx import helper

import corten
from builders import model_of, normal

LAST, FIRST, NO, YES = byte(0), byte(1), byte(0), byte(1)
X, Y, VOLUME = normal(2, 6, 8, 4), normal(2, 1, 8, 4, seed=1), normal(1, 4, 5, 6, 3)
POSITIVE, BYTES, BIAS = np.abs(X) + 0.1, (X * 30).astype(np.int8), normal(8, seed=2)
ONE_EACH = [normal(4, seed=3), np.abs(normal(4, seed=4)), normal(4, seed=5), normal(4, seed=6)]
SLIDE = [1, 0, 2, 1, 2, 1]  # left, right, top, bottom, and the strides across and down
CONV = Case(6, [X], [*SLIDE, 1, 2, YES, LAST], [normal(8, 2, 3, 4), BIAS])
DEPTHWISE = Case(7, [X], [*SLIDE, 1, 2, YES, LAST], [normal(1, 2, 3, 8), BIAS])
DENSE = Case(8, [X], [YES, YES], [normal(8, 192), BIAS])


def origins(*rows):
    return 0, len(rows), 4, [(ints(*row),) for row in rows]


def detection(is_regular):
    fields = [5, 1, 3, real(0.6), real(0.3), 3, byte(is_regular), real(10), real(9), real(5), real(4)]
    inputs, shapes = [normal(1, 30, 4), normal(1, 30, 4, seed=1)], [(1, 5, 4), (1, 5), (1, 5), (1,)]
    return Case(34, inputs, fields, [np.abs(normal(30, 4, seed=2))], ["float32"] * 4, shapes)


ACTIVATIONS = [kind for kind in range(12) if kind != 5]  # Arm NN reads its own softplus as a sigmoid
CASES = [
    *(Case(1, [POSITIVE if kind == 8 else X], [byte(kind), real(0.7), real(-0.3)]) for kind in ACTIVATIONS),
    *(Case(code, [X, Y]) for code in (2, 10, 17, 18, 20, 27, 43)),
    *(Case(code, [POSITIVE]) for code in (23, 24, 47)),
    *(Case(code, [X.round(), Y.round()], results=["bool"]) for code in (19, 25)),
    *(Case(53, [X.round(), Y.round()], [byte(kind)], results=["bool"]) for kind in range(6)),
    *(Case(55, [POSITIVE], [byte(kind)]) for kind in (0, 1, 2, 3, 4, 6, 7, 8)),
    *(Case(60, [X > 0, Y > 0], [kind], results=["bool"]) for kind in (NO, YES)),
    *(Case(70, [POSITIVE, Y], [byte(kind)]) for kind in range(8)),
    Case(55, [X > 0], [byte(5)], results=["bool"]),
    Case(62, [(X * 9).astype(np.int32)]),
    Case(37, [X], results=["uint8"]),
    Case(38, [BYTES]),
    Case(2, [BYTES, BYTES[:1]], results=["int8"]),
    CONV,
    DEPTHWISE,
    DENSE,
    Case(6, [X], [*SLIDE, 1, 1, NO, FIRST], [normal(8, 6, 2, 3)]),
    Case(6, [BYTES], [*SLIDE, 1, 1, YES, LAST], [BYTES[:, :2, :2] // 8, ints(900, -400)], ["int8"]),
    Case(7, [X], [*SLIDE, 1, 1, NO, FIRST], [normal(1, 2, 3, 12)]),
    Case(8, [X], [NO, NO], [normal(192, 5)]),
    Case(66, [VOLUME], [1, 0, 0, 1, 1, 1, 1, 2, 1, 2, 1, 1, YES, byte(2)], [normal(2, 3, 2, 3, 8), BIAS]),
    Case(44, [X], [1, 0, 2, 1, 2, 3, YES, LAST], [normal(8, 4, 3, 4), BIAS]),
    Case(44, [X], [0, 0, 0, 0, 2, 2, NO, FIRST], [normal(3, 6, 2, 2)]),
    Case(69, [X, X[:1]], [NO, YES]),
    *(
        Case(13, [X], [byte(method), 1, 1, 1, 0, 3, 2, 2, 2, up, exclude, up])
        for method in range(3)
        for up in (NO, YES)
        for exclude in (NO, YES)
    ),
    Case(67, [VOLUME], [byte(1), 1, 0, 0, 1, 1, 0, 2, 3, 2, 2, 1, 1, NO, YES, byte(2)]),
    *(Case(45, [X], [11, 5, method, LAST, *how]) for method in (NO, YES) for how in ([NO, NO], [YES, NO], [NO, YES])),
    Case(26, [X], [5, 11, FIRST]),
    Case(3, [X], [ints(2, 1), ints(1, 0, 0, 2), LAST]),
    Case(16, [X], [ints(2, 3), ints(1, 1, 0, 2), FIRST]),
    Case(42, [X], [2, FIRST]),
    Case(50, [X], [2, LAST]),
    Case(65, [X], [1, 2]),
    *(Case(code, [X, Y], [1, *origins([0, 0, 0, 0], [0, 6, 0, 0])[1:]]) for code in (31, 41)),
    Case(
        33,
        [X],
        [origins([0, 0, 0, 0], [0, 0, 3, 0]), [(ints(2, 6, 3, 4),), (ints(2, 6, 5, 4),)]],
        results=["float32"] * 2,
        shapes=[(2, 6, 3, 4), (2, 6, 5, 4)],
    ),
    Case(58, [ints(2, 3)], [real(1.5)], shapes=[(2, 3)]),
    Case(29, [X, ints(3, 0, 5)], [1]),
    Case(68, [X, ints([1, 5], [0, 2])]),
    *(Case(22, [X], [ints(0, 0, 1, 2, 2, 0, 0, 1), real(2), byte(mode)]) for mode in range(3)),
    Case(22, [BYTES], [ints(0, 0, 1, 2, 2, 0, 0, 1), real(7)], results=["int8"]),
    *(Case(code, [X], [ints(0, 2, 3, 1)]) for code in (12, 56)),
    Case(14, [X], [ints(12, -1)]),
    Case(63, [X], results=["int32"]),
    Case(71, [X], None, [ints(1, -1)]),
    Case(49, [X], [ints(1, 2, 0, 1), ints(1, 3, 8, 2)]),
    Case(46, [X, -X], [2, 2, ints(*X.shape)]),
    Case(28, [X], [ints(1, 4, 0, 0), ints(2, 0, 7, 0), ints(1, -2, 3, 1), 0, 8, 1]),
    Case(72, [X], [ints(1, 2, 1, 3)]),
    *(Case(48, [X], [largest, -2], results=["int32"]) for largest in (NO, YES)),
    Case(4, [X], [real(0.01), LAST], ONE_EACH),
    Case(51, [X], [real(2), real(1), real(0.01), FIRST]),
    *(Case(32, [X], [layout]) for layout in (LAST, FIRST)),
    *(Case(code, [X], [real(0.5), axis]) for code in (15, 52) for axis in (1, -1)),
    Case(30, [X], [ints(1, 2), YES]),
    *(Case(61, [X], [NO, ints(1), byte(kind)]) for kind in range(5)),
    Case(21, [X], [NO, NO, 3, real(0.3), real(0.7), real(2), LAST]),
    Case(21, [X], [YES, NO, 3, real(0.3), real(0.7), real(2), FIRST]),
    *map(detection, (False, True)),
]


def run(content, case, backend="cpu"):
    feeds = {f"x{at}": x for at, x in enumerate(case.inputs)}
    return feeds, corten.load(content, backend).run(feeds)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case.code))
def test_agrees_with_armnn(case, tmp_path):
    feeds, results = run(serialize(case), case, "reference")
    (tmp_path / "model").write_bytes(serialize(case, [result.shape for result in results.values()]))
    for got, want in zip(results.values(), answers(2308, tmp_path / "model", feeds, results, tmp_path), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case.code))
def test_the_cpu_agrees_with_the_reference_in_either_layout(case):
    _, expected = run(serialize(case), case, "reference")
    _, results = run(serialize(case, is_old=case.code not in (66, 71), order=lambda layers: layers[::-1]), case)
    for got, want in zip(results.values(), expected.values(), strict=True):
        np.testing.assert_allclose(got.astype(float), want.astype(float), 1e-4, 1 if got.dtype.itemsize == 1 else 1e-5)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(("case", "order", "groups"), [(CONV, (0, 3, 1, 2), 1), (DEPTHWISE, (3, 0, 1, 2), 4)])
def test_convolutions_agree_with_onnx_runtime(case, order, groups, is_old):
    node = helper.make_node(
        "Conv", ["x", "w", "b"], ["y"], pads=[2, 1, 1, 0], strides=[1, 2], dilations=[2, 1], group=groups
    )
    port, weights = ("float32", None), {"w": case.weights[0].transpose(order), "b": BIAS}
    model = model_of([node], {"x": port}, {"y": port}, weights)
    model.ir_version = 10
    [want] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(
        run(serialize(case, is_old=is_old), case)[1]["y0"], want.transpose(0, 2, 3, 1), atol=1e-5
    )


def test_ports():
    model = corten.load(serialize(Case(2, [BYTES, BYTES], results=["uint8"], shapes=[X.shape])))
    assert (model.format, model.operators) == ("Arm NN", {"Addition": 1})
    assert [(port.name, port.shape) for port in model.inputs] == [("x0", X.shape), ("x1", X.shape)]
    assert model.outputs[0].quantization == (SCALE, 128)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (serialize(DENSE)[:-900], "cut short"),
        (serialize(Case(35, [X])), "layer Lstm"),
        (serialize(DENSE, [(2, 9)]), 'FullyConnected "layer": cannot reshape'),
        (serialize(DENSE, order=lambda layers: layers[:1] + layers[2:]), "reads layer 1, which is missing"),
    ],
    ids=["cut", "lacking", "shape", "link"],
)
def test_refusals_name_the_cause(content, cause):
    with pytest.raises(corten.Error, match=cause):
        corten.load(content)


def test_the_tools_know_layers_by_name(tmp_path):
    report = corten.tools.compare(corten.load(serialize(DENSE)), tensor="layer", layers=True)
    assert report["passed"] and [layer["source"] for layer in report["layers"]] == ['FullyConnected "layer"']
    (tmp_path / "lstm.armnn").write_bytes(serialize(Case(35, [X])))
    report = corten.tools.inspect(tmp_path / "lstm.armnn")
    assert (report["unsupported"], report["inputs"][0]["name"]) == (["layer Lstm"], "x0")


def test_damage_never_panics():
    random, outcomes = np.random.default_rng(0), []
    for case in CASES:
        content = serialize(case)
        for _ in range(8):
            damaged = bytearray(content)
            damaged[random.integers(min(len(content), 600))] ^= 1 << random.integers(8)
            try:
                outcomes.append(corten.load(damaged).format)
            except corten.Error as error:
                outcomes.append(str(error))
    assert [outcome for outcome in outcomes if "a bug in Corten" in outcome] == []
