"""Published models, the ways to name one, and damage."""

import json
import pickle
import shutil
import struct

import numpy as np
import pytest

import corten
from builders import normal, refused
from shared_data import shared
from wire import encode

TEXTLINE = "paddle/pplcnet_x0_25_textline_ori"


def record(array):
    header = encode({1: 5, 2: list(array.shape)})
    return struct.pack("<IQII", 0, 0, 0, len(header)) + header + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(shared(TEXTLINE), tmp_path / "model", copy_function=shutil.copyfile)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["", "inference.json", "inference.pdiparams"])
def test_published_model(name, backend):
    oracle, model = np.load(shared(TEXTLINE) / "oracle.npz"), corten.load(shared(TEXTLINE) / name, backend)
    assert (model.format, model.inputs[0].shape) == ("Paddle", (None, 3, 80, 160))
    [result] = pickle.loads(pickle.dumps(model)).run({"x": oracle["in_x"]}).values()
    np.testing.assert_allclose(result, oracle["out_0"], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("PP-LCNet_x1_0_doc_ori", (1, 3, 224, 224), (1, 4)),
        ("PP-OCRv5_server_det", (1, 3, 32, 64), (1, 1, 32, 64)),
        ("PP-OCRv5_server_rec", (2, 3, 48, 32), (2, 4, 18385)),
        ("UVDoc", (1, 3, 40, 30), (1, 3, 40, 30)),
    ],
)
def test_published_graphs_give_their_shapes(tmp_path, name, given, expected):
    graph = shutil.copyfile(shared(f"paddle/pir_graphs_without_weights/{name}.json"), tmp_path / "m.json")
    operators = json.loads(graph.read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    shapes = {op["A"][3]: op["O"]["TT"]["D"][1] for op in operators if op["#"] == "p"}
    weights = [np.full(shape, 1 / np.prod(shape), np.float32) for _, shape in sorted(shapes.items())]
    graph.with_suffix(".pdiparams").write_bytes(b"".join(map(record, weights)))
    model = corten.load(tmp_path)
    [result] = model.run({model.inputs[0].name: normal(*given)}).values()
    assert result.shape == expected
    assert np.isfinite(result).all()


def operator(name, inputs, outputs, *attributes):
    roles = ([{1: role, 2: names} for role, names in side.items()] for side in (inputs, outputs))
    return dict(zip((1, 2), roles, strict=True)) | {3: name, 4: list(attributes)}


def pdmodel(folder, *blocks):
    """Feeds `x` [?, 3, 2] to the blocks, and fetches it again. `w` is [3] and `limit` is 100."""
    declared = {"x": [-1, 3, 2], "w": [3], "limit": []}
    variables = [
        {1: name, 2: {1: 7, 3: {1: {1: 5, 2: sizes}}}, 3: int(name != "x")} for name, sizes in declared.items()
    ]
    main = [operator("feed", {}, {"Out": "x"}), *blocks[0], operator("fetch", {"X": "x"}, {})]
    inner = [{1: number, 2: 0, 4: block} for number, block in enumerate(blocks[1:], 1)]
    (folder / "m.pdmodel").write_bytes(encode({1: [{1: 0, 2: -1, 3: variables, 4: main}, *inner]}))
    (folder / "m.pdiparams").write_bytes(record(np.float32(100)) + record(np.float32([1, 2, 3])))
    return folder


GROW = operator("elementwise_add", {"X": "x", "Y": "w"}, {"Out": "x"}, {1: "axis", 3: 1})
COMPARE = [
    operator("reduce_max", {"X": "x"}, {"Out": "top"}, {1: "reduce_all", 10: 1}),
    operator("less_than", {"X": "top", "Y": "limit"}, {"Out": "again"}),
]
LOOP = operator("while", {"Condition": "again"}, {"Out": "x"}, {1: "sub_block", 12: 1})


def test_a_loop_sets_variables(tmp_path):
    model = corten.load(pdmodel(tmp_path, [*COMPARE, LOOP], [GROW, *COMPARE]))
    for start, rounds in [(90, 4), (100, 0), (98, 1), (89, 4)]:
        result = model.run({"x": np.full((2, 3, 2), start, np.float32)})["x"]
        np.testing.assert_array_equal(result, np.broadcast_to(start + rounds * np.c_[[1, 2, 3]], (2, 3, 2)))


@pytest.mark.parametrize("name", ["m.pdmodel", "m.pdiparams"])
def test_the_command_writes_over_neither_file(tmp_path, name):
    assert "is being read" in refused("inspect", pdmodel(tmp_path, [GROW]), "--dot", tmp_path / name)


def test_a_saved_model_has_its_weights_aligned(tmp_path):
    weights, x = normal(20_000, 3, 2), normal(1, 3, 2)
    pdmodel(tmp_path, [operator("elementwise_add", {"X": "x", "Y": "w"}, {"Out": "x"}, {1: "axis", 3: 0})])
    (tmp_path / "m.pdiparams").write_bytes(record(np.float32(100)) + record(weights))
    saved = corten.load(tmp_path).to_bytes()
    assert saved.index(weights.tobytes()) % 64 == 0
    np.testing.assert_array_equal(corten.load(saved).run({"x": x})["x"], x + weights)
    assert corten.load(saved).to_bytes() == saved


def test_all_missing_operators_are_listed(tmp_path):
    with pytest.raises(corten.UnsupportedError, match="operator one\n  operator two"):
        corten.load(pdmodel(tmp_path, [operator("two", {}, {}), LOOP], [operator("one", {}, {})]))


def test_a_block_cannot_hold_itself(tmp_path):
    with pytest.raises(corten.ModelError, match="used twice"):
        corten.load(pdmodel(tmp_path, [LOOP], [LOOP]))


def test_a_graph_saved_by_an_editor(folder):
    graph = folder / "inference.json"
    graph.write_text(json.dumps(json.loads(graph.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert corten.load(folder).operators == corten.load(shared(TEXTLINE)).operators


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("inference.json", lambda old: old[:5000], "cut short"),
        ("inference.json", lambda old: old.replace(b'"version":1', b'"version":99'), "PIR version 99"),
        ("inference.json", None, "no .json or .pdmodel lies beside it"),
        ("inference.pdiparams", lambda old: old[:-3], "inference.pdiparams: it is cut short"),
        ("inference.pdiparams", lambda old: old + record(normal(2)), "146 tensors, but this model has 145"),
        ("inference.pdiparams", lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("inference.pdiparams", None, "no Paddle model"),
    ],
)
def test_damage_is_named(folder, name, change, cause):
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(corten.Error, match=cause):
        corten.load(folder)


def test_a_folder_of_two_models_is_ambiguous(folder):
    with pytest.raises(corten.FileError, match="holds 2 Paddle models"):
        corten.load(pdmodel(folder, [GROW]))


def test_bytes_lack_the_weights():
    with pytest.raises(corten.FileError, match="load the model by its path"):
        corten.load(shared(f"{TEXTLINE}/inference.json").read_bytes())
