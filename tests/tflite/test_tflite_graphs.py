"""Control flow, state, signatures, custom operators that LiteRT lacks, and damaged files."""

import pickle

import numpy as np
import pytest
from flatbuffer_models import XNNPACK, Graph, Node, Tensor, constant, given, litert, options, run, serialize
from flatbuffers import flexbuffers
from operator_cases import CASES, real
from small_graphs import accumulator, loop, single, vector

import corten
from builders import assert_close


def assert_agrees(content, calls):
    for backend in ["reference", "cpu"]:
        model = corten.load(content, backend=backend)
        for call, want in zip(calls, litert(content, calls), strict=True):
            assert_close(run(model, call), want)


def test_if_follows_each_call():
    main = single("IF", given([True]), vector(), settings=options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
    content = serialize(main, single("NEG", vector()), single("SQUARE", vector()))
    assert_agrees(content, [[np.array([truth]), vector().data] for truth in [True, False, True]])


def test_while_runs_as_often_as_each_call_needs():
    assert_agrees(loop(1), [[np.int32([start]), vector().data] for start in [0, 2, 9, 0]])


def test_a_composite_runs_its_decomposition():
    settings = options("StableHLOComposite", name="square", decompositionSubgraphIndex=1)
    model = corten.load(
        serialize(single("STABLEHLO_COMPOSITE", vector(), settings=settings), single("SQUARE", vector()))
    )
    assert run(model, [vector().data])[0].tolist() == [1, 4, 9]


def test_variables_carry_over():
    assert_agrees(accumulator(), [[vector().data]] * 3)


def test_signatures_share_the_state_that_reset_clears():
    model = corten.load(accumulator())
    assert model.is_stateful and model.signatures == ["add", "peek"]
    add, peek, ones = model.signature("add"), model.signature("peek"), {"x0": np.ones(3, np.float32)}
    add.run(ones)["y0"][:] = 0  # the caller's array is not the state
    assert add.run(ones)["y0"].tolist() == peek.run(ones)["y0"].tolist() == [12] * 3
    model.reset()
    assert peek.run(ones)["y0"].tolist() == [10] * 3
    assert pickle.loads(pickle.dumps(add)).run(ones)["y0"].tolist() == [11] * 3
    with pytest.raises(corten.Error, match=r'no signature "sum".*add.*peek'):
        model.signature("sum")


def test_each_call_once_runs_once():
    def opening(name):
        handle = Tensor("resource")
        return handle, Node("VAR_HANDLE", [], [handle], options("VarHandle", container=name[0], sharedName=name[1]))

    names, starts, nodes = [("a/b", "c"), ("a", "b/c")], [], []
    for number, name in enumerate(names, 1):
        (handle, opened), old, new = opening(name), Tensor(shape=(3,)), Tensor(shape=(3,))
        starts.append(Graph([opened, Node("ASSIGN_VARIABLE", [handle, constant([number] * 3, "float32")], [])]))
        nodes += [Node("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=number)), opened]
        nodes += [Node("READ_VARIABLE", [handle], [old]), Node("ADD", [old, vector()], [new])]
        nodes.append(Node("ASSIGN_VARIABLE", [handle, new], []))
    sums = [node.outputs[0] for node in nodes if node.name == "ADD"]
    assert_agrees(serialize(Graph(nodes, outputs=sums), *starts), [[vector().data] * 2] * 3)


def test_a_kept_input_is_copied():
    handle, x, old = Tensor("resource"), vector(), Tensor(shape=(3,))
    opened = Node("VAR_HANDLE", [], [handle], options("VarHandle", sharedName="last"))
    write = Graph([opened, Node("ASSIGN_VARIABLE", [handle, x], [])], outputs=[x])
    model = corten.load(serialize(write, Graph([opened, Node("READ_VARIABLE", [handle], [old])], signature="read")))
    array = np.float32([1, 2, 3])
    run(model, [array])
    array[:] = 0
    assert model.signature("read").run({})["y0"].tolist() == [1, 2, 3]


def test_an_open_batch_takes_any_size():
    x = given(np.zeros((1, 3), "int8"), scale=0.5, zero=-3, fields={"shapeSignature": [-1, 3]})
    content = serialize(single("DEQUANTIZE", x))
    model = corten.load(content)
    assert model.inputs[0][2:] == ((None, 3), (0.5, -3)) and not model.is_stateful
    for batch in [1, 4, 2]:
        call = [np.arange(3 * batch, dtype="int8").reshape(batch, 3)]
        assert_close(run(model, call), litert(content, [call])[0])


def custom(name, inputs, settings=None, outputs=1):
    """Runs a custom operator, whose results the tests work out with NumPy."""
    node = Node(name, [given(x, "float32") for x in inputs], [Tensor() for _ in range(outputs)], settings)
    return run(corten.load(serialize(Graph([node]))), [tensor.data for tensor in node.inputs])


@pytest.mark.parametrize(("name", "fold"), [("MaxPool3D", np.max), ("AveragePool3D", np.mean)])
def test_volume_pools(name, fold):
    x, sizes = real(1, 4, 6, 2, 3).data, [1, 2, 3, 1, 1]
    settings = flexbuffers.Dumps({"ksize": sizes, "strides": sizes, "padding": "VALID", "data_format": "NDHWC"})
    assert_close(custom(name, [x], settings), [fold(x.reshape(1, 2, 2, 2, 3, 2, 3), axis=(2, 4))])


def test_unpooling_puts_the_maxima_back():
    x, settings = real(1, 4, 6, 3).data, np.int32([1, 2, 2, 2, 2]).tobytes()
    peaks, positions = custom("MaxPoolingWithArgmax2D", [x], settings, outputs=2)
    assert_close([peaks], [x.reshape(1, 2, 2, 3, 2, 3).max(axis=(2, 4))])
    only_peaks = np.where(x == peaks.repeat(2, 1).repeat(2, 2), x, 0)
    assert_close(custom("MaxUnpooling2D", [peaks, positions], settings), [only_peaks])


def test_unpooling_agrees_with_xnnpack():
    x, pooled = real(1, 4, 6, 3), [Tensor(shape=(1, 2, 3, 3)) for _ in range(2)]
    settings = np.int32([2, 2, 2, 2, 2, 0, 0, 0, 0, 0]).tobytes()
    pool = Node("MaxPoolingWithArgmax2D", [x], pooled, settings)
    content = serialize(Graph([pool, Node("MaxUnpooling2D", pooled, [Tensor(shape=x.shape)], settings)]))
    assert_close(run(corten.load(content), [x.data]), litert(content, [[x.data]], XNNPACK)[0])


def test_a_crop_fits_its_landmarks():
    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    corners = np.array([[0, 0], [6, 0], [6, 2], [0, 2]]) @ turn + [10, 20]
    settings = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2, 3]}
    settings |= {"output_width": 16, "output_height": 8, "scale_x": 2.0, "scale_y": 1.0, "target_rotation_radians": 0.0}
    (matrix,) = custom(
        "Landmarks2TransformMatrix", [np.pad(corners, [(0, 0), (0, 1)])[None]], flexbuffers.Dumps(settings)
    )
    assert_close(custom("TransformLandmarks", [[[[4, 0], [12, 0], [12, 8], [4, 8]]], matrix]), [np.float32([corners])])


def test_an_image_is_sampled_through_a_matrix():
    matrix = np.eye(4)
    matrix[:2] = [[0.7, -0.4, 0, 1.3], [0.4, 0.7, 0, -0.6]]
    rows, columns = np.mgrid[:5, :6]
    ramp, settings = (3 * columns + rows)[None, ..., None], flexbuffers.Dumps({"output_height": 4, "output_width": 5})
    x, y = (row[0] * columns[:4, :5] + row[1] * rows[:4, :5] + row[3] for row in matrix[:2])
    want = np.float32(np.where((x >= 0) & (y >= 0), 3 * x + y, 0))[None, ..., None]
    assert_close(custom("TransformTensorBilinear", [ramp, matrix[None]], settings), [want])


def test_repeated_names_become_distinct():
    inputs = [given([1], "float32", fields={"name": name}) for name in ["a", "a", "a#1"]]
    model = corten.load(serialize(Graph([Node("ADD_N", inputs, [Tensor()])])))
    assert [port.name for port in model.inputs] == ["a", "a#1", "a#1#2"]


def test_all_missing_operators_are_named():
    content = serialize(Graph([Node("FlexErf", [vector()]), Node("LSH_PROJECTION", [vector()])]))
    with pytest.raises(corten.Error, match=r"FlexErf \(a TensorFlow operator\)\s+operator LSH_PROJECTION"):
        corten.load(content)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (Node("ADD", [vector(), vector()], options=options("Add", fusedActivationFunction=4)), "fused activation 4"),
        (Node("DIV", [given([1j], "complex64")] * 2, [Tensor("complex64")]), "complex numbers"),
        (Node("UNPACK", [vector()], [Tensor(), Tensor()]), "does not give 2 outputs"),
    ],
)
def test_what_would_be_misread_is_refused(node, cause):
    with pytest.raises(corten.Error, match=cause):
        corten.load(serialize(Graph([node])))


def test_a_partial_download_is_named():
    content = serialize(single("ADD", vector(), constant([1, 2, 3], "float32")))
    with pytest.raises(corten.Error, match="cut short"):
        corten.load(content[: len(content) // 2])


def test_damaged_files_give_errors_and_never_panics():
    rng, outcomes = np.random.default_rng(0), set()
    for case in CASES:
        content = np.frombuffer(serialize(Graph([case.node])), np.uint8)
        for _ in range(4):
            damaged = content.copy()
            damaged[rng.integers(2, min(len(content) // 4, 200)) * 4] = rng.choice([0, 1, 2, 3, 5, 255])
            try:
                outcomes.add(corten.load(damaged.tobytes()).format)
            except corten.Error as error:
                outcomes.add(str(error) if "a bug in Corten" in str(error) else "refused")
    assert outcomes == {"TFLite", "refused"}
