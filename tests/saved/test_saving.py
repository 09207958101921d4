"""Saving and loading `.corten` files."""

import os
import pickle

import armnn_files
import numpy as np
import onnx
import onnxruntime
import pytest
from flatbuffer_models import Graph, as_real, serialize
from onnx import helper, numpy_helper
from operator_cases import CASES
from random_graphs import Builder

import corten
from builders import EXAMPLE, linear, model_of, normal, printed, refused, reported, save
from saved_files import BLOCK, GRAPHS, MODEL, NEIGHBOUR, graphs_alone, patched, sections
from shared_data import shared

WEIGHTS = normal(200, 100)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def source_alone(file):
    """As another build sees it."""
    return patched(file, sections(file)[GRAPHS][0], b"other")


def described(model):
    return model.format, model.inputs, model.outputs, model.metadata, model.operators, model.signatures


def check_both_parts(origin, calls, backend="cpu"):
    model = corten.load(origin, backend)
    expected = [model.run(call) for call in calls]
    file = model.to_bytes()
    for twin in (corten.load(part(file), backend) for part in (graphs_alone, source_alone)):
        assert described(twin) == described(model)
        np.testing.assert_equal([twin.run(call) for call in calls], expected)
        assert twin.steps() == model.steps()
    return file


def noise(model, count=1):
    rng = np.random.default_rng(0)

    def array(port):
        return rng.integers(0, 100, [size if isinstance(size, int) else 1 for size in port.shape]).astype(port.dtype)

    return [{port.name: array(port) for port in model.inputs} for _ in range(count)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_tflite_operators(backend, subtests):
    for case in CASES:
        graph = Graph([case.node])
        model = corten.load(content := serialize(graph), "reference")
        feeds = {port.name: as_real(tensor.data) for port, tensor in zip(model.inputs, graph.inputs, strict=True)}
        with subtests.test(case.node.name):
            check_both_parts(content, [feeds] * (3 if model.is_stateful else 1), backend)


@pytest.mark.parametrize("seed", range(60))
def test_onnx_graphs_of_open_sizes(seed):
    model, calls = Builder(seed).build()
    check_both_parts(model.SerializeToString(), calls)


def test_sizes_that_depend_on_data():
    model = model_of([helper.make_node("NonZero", ["x"], ["y"])], {"x": ("float32", ["n"])}, {"y": ("int64", None)})
    calls = [{"x": np.float32(x)} for x in ([0, 3, 0, 4], [0, 0, 0], [5, 0], [1, 2, 3, 4, 5])]
    file = check_both_parts(model.SerializeToString(), calls[:2])
    twin = corten.load(file)
    assert [twin.run(call)["y"].tolist() for call in calls[::-1]] == [[[0, 1, 2, 3, 4]], [[0]], [[]], [[1, 3]]]


@pytest.mark.parametrize(
    "name",
    [
        "lc0/maia-1900.pb.gz",
        "lc0/synthetic/bt4_like.pb.gz",
        "tflite/derived_resnet8_int16x8.tflite",
        "tflite/ssd_mobilenet_v1_coco_uint8.tflite",
        "tflite/tflm_dtln_lstm_int8.tflite",
        "tflite/tflm_keyword_svdf_int8.tflite",
        "paddle/pplcnet_x0_25_textline_ori",
    ],
)
def test_published_models(name):
    check_both_parts(shared(name), noise(corten.load(shared(name)), 3))


def test_arm_nn():
    content = armnn_files.serialize(armnn_files.Case(8, [normal(2, 200)], [armnn_files.byte(0)] * 2, [WEIGHTS]))
    check_both_parts(content, noise(corten.load(content)))


def test_a_call_that_fits_no_graph_is_lowered_from_weights_that_the_importer_decodes():
    model = corten.load(shared("lc0/maia-1900.pb.gz"))
    calls = [{"planes": normal(batch, 112, 8, 8)} for batch in (1, 3, 1)]
    model.run(calls[0])
    twin = corten.load(model.to_bytes())
    np.testing.assert_equal([twin.run(call) for call in calls], [model.run(call) for call in calls])


def test_external_weights_are_held_once(tmp_path):
    (tmp_path / "source/data").mkdir(parents=True)
    onnx.save(linear(WEIGHTS), "source/model.onnx", save_as_external_data=True, location="./data/weights")
    file = check_both_parts("source/model.onnx", [{"x": normal(2, 200)}])
    assert file[sections(file)[NEIGHBOUR][1]] == WEIGHTS.tobytes()
    assert len(file) < WEIGHTS.nbytes + 2000


def test_the_model_inside_is_onnx_with_its_weights_aligned():
    other, listed = normal(100, 171, seed=1), normal(171, 101, seed=2)
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(other)),
        *(
            helper.make_node("MatMul", pair.split(), [name])
            for pair, name in [("x a", "p"), ("p b", "q"), ("q c", "y")]
        ),
    ]
    model = model_of(nodes, {"x": ("float32", [2, 200])}, {"y": ("float32", [2, 101])}, {"a": WEIGHTS})
    model.graph.initializer.append(helper.make_tensor("c", onnx.TensorProto.FLOAT, listed.shape, listed.ravel()))
    model.ir_version, feeds = 10, {"x": normal(2, 200)}
    file = check_both_parts(model.SerializeToString(), [feeds])
    assert [file.index(weights.tobytes()) % 64 for weights in (WEIGHTS, other, listed)] == [0, 0, 0]
    assert len(file) < model.ByteSize() + 2000
    [result] = onnxruntime.InferenceSession(file[sections(file)[MODEL][1]]).run(None, feeds)
    np.testing.assert_allclose(result, feeds["x"] @ WEIGHTS @ other @ listed, atol=0.01)
    assert corten.load(file).to_bytes() == file


def test_a_file_may_be_saved_over_while_it_is_loaded():
    corten.load(linear(WEIGHTS).SerializeToString()).save("m.corten")
    os.chmod("m.corten", 0o640)
    model, x = corten.load("m.corten"), normal(3, 200)
    model.save("m.corten")
    for loaded in (model, corten.load("m.corten")):
        np.testing.assert_allclose(loaded.run({"x": x})["y"], x @ WEIGHTS, atol=1e-3)
    assert (os.listdir(), os.stat("m.corten").st_mode & 0o777) == (["m.corten"], 0o640)


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    os.utime(save(linear(WEIGHTS)), (0, 0))
    model = corten.load("model.onnx")
    (tmp_path / "m.corten").write_text("old")
    with pytest.raises(corten.FileError, match="cannot write"):
        model.save("missing/m.corten")
    with pytest.raises(corten.InputError, match="expected a path"):
        model.save(3)
    save(linear(-WEIGHTS))
    with pytest.raises(corten.FileError, match="overwritten"):
        model.save("m.corten")
    assert (sorted(os.listdir()), (tmp_path / "m.corten").read_text()) == (["m.corten", "model.onnx"], "old")


@pytest.mark.parametrize("threads", [1, 3])
def test_damage_to_any_block_is_found_by_load(tmp_path, threads):
    file = corten.load(linear(normal(1500, 1500)).SerializeToString()).to_bytes()
    for at in (1000, BLOCK + 5, 2 * BLOCK):
        (tmp_path / "m.corten").write_bytes(file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :])
        with pytest.raises(corten.ModelError, match=rf"m.corten: the file is damaged: bytes {at // BLOCK * BLOCK}\.\."):
            corten.load("m.corten", threads=threads)


def with_name_forged(file, name):
    graphs = sections(file)[GRAPHS][1]
    return patched(file, file.index(name, graphs.start, graphs.stop), name.upper())


def test_a_forged_description_is_found_when_the_source_is_needed():
    model = corten.load(EXAMPLE / "model.onnx")
    model.run({"image": normal(1, 3, 48, 48)})
    forged = corten.load(with_name_forged(model.to_bytes(), b"image"))
    forged.run({"IMAGE": normal(1, 3, 48, 48)})
    with pytest.raises(corten.Error, match="describes another model"):
        forged.run({"IMAGE": normal(2, 3, 48, 48)})


def test_a_forged_chess_network_is_refused():
    evaluator = corten.chess.Evaluator(shared("lc0/meangirl-8.pb.gz"))
    evaluator.evaluate(["startpos"])
    with pytest.raises(corten.ModelError, match="not those of an Lc0 network"):
        corten.chess.Evaluator(with_name_forged(evaluator.model.to_bytes(), b"policy")).evaluate(["startpos"])


def test_a_pickle_holds_the_weights_and_the_options():
    onnx.save(linear(WEIGHTS), "model.onnx", save_as_external_data=True, location="weights")
    pickled, x = pickle.dumps(corten.load("model.onnx", "reference")), normal(2, 200)
    for name in os.listdir():
        os.remove(name)
    twin = pickle.loads(pickled)
    np.testing.assert_allclose(twin.run({"x": x})["y"], x @ WEIGHTS, atol=1e-3)
    assert {step.backend for step in twin.steps()} == {"reference"}


def test_convert_saves_a_graph_for_the_sizes_that_it_is_given(tmp_path):
    report = reported("convert", EXAMPLE / "model.onnx", "m.corten", "--dim", "batch=2")
    assert (report["bytes"], report["inputs"][0]["shape"]) == (os.path.getsize("m.corten"), [2, 3, 48, 48])
    printed("convert", "m.corten", "m.corten", EXAMPLE / "star.png")
    model = corten.load(graphs_alone((tmp_path / "m.corten").read_bytes()))
    assert [model.run({"image": normal(batch, 3, 48, 48)})["logits"].shape for batch in (1, 7)] == [(1, 5), (7, 5)]
    assert printed("run", "m.corten", EXAMPLE / "star.png") == printed(
        "run", EXAMPLE / "model.onnx", EXAMPLE / "star.png"
    )
    assert reported("inspect", "m.corten")["format"] == "ONNX"


def test_convert_saves_a_model_that_guessed_inputs_do_not_suit():
    pool = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[3])
    save(model_of([pool], {"x": ("float32", [1, 1, "n"])}, {"y": ("float32", None)}))
    assert "shorter than the window" in refused("convert", "model.onnx", "m.corten", "--dim", "n=2")
    assert not os.path.exists("m.corten")
    assert "It holds no graph" in printed("convert", "model.onnx", "m.corten")
    assert corten.load("m.corten").run({"x": np.float32([[[1, 4, 2, 3]]])})["y"].tolist() == [[[4, 4]]]
