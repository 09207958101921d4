"""`corten accuracy`, with a model whose six scores are a picture's six pixels."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from builders import model_of, printed, refused, reported, save

NAMES = ["ant", "bee", "cat", "dog", "eel", "red fox"]
SCORES = np.random.default_rng(0).permuted(np.tile(np.arange(6, dtype=np.uint8) * 40, (45, 1)), axis=1)
TRUTHS = np.where(np.arange(45) % 3 == 0, np.arange(45) // 3 % 6, SCORES.argmax(1))
RANKS = (SCORES[np.arange(45), TRUTHS, None] < SCORES).sum(1)
CORRECT = (45, (RANKS < 1).sum(), (RANKS < 5).sum())


def classifier(batch="batch"):
    nodes = [helper.make_node("Flatten", ["x"], ["y"])]
    return save(model_of(nodes, {"x": ("uint8", [batch, 1, 2, 3])}, {"y": ("uint8", [batch, 6])}))


def draw(place):
    """Saves each picture at the path that `place` gives for its number and its class."""
    for number, (scores, truth) in enumerate(zip(SCORES, TRUTHS, strict=True)):
        path = Path("data", place(number, truth))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scores.reshape(2, 3)).save(path, "PNG")


def measured(*arguments, batch="batch"):
    report = reported("accuracy", classifier(batch), *arguments, "--layout", "nchw")
    return report, (report["pictures"], report["top1_correct"], report["top5_correct"])


@pytest.mark.parametrize(
    ("batch", "options", "size"), [("n", [], 16), ("n", ["--batch", 7], 7), (4, [], 4), (1, [], 1)]
)
def test_figures_do_not_depend_on_the_batch(batch, options, size):
    draw(lambda number, truth: f"{NAMES[truth]}/{number}.png")
    report, counts = measured("data", *options, batch=batch)
    assert (counts, report["batch"], report["top1"]) == (CORRECT, size, CORRECT[1] / 45)
    matrix = np.zeros((6, 6), int)
    np.add.at(matrix, (TRUTHS, SCORES.argmax(1)), 1)
    wanted = {(a, b): (matrix[a, b], matrix[a].sum()) for a, b in np.argwhere(matrix).tolist() if a != b}
    confusions = report["confusions"]
    assert {(it["truth"]["index"], it["answer"]["index"]): (it["count"], it["of"]) for it in confusions} == wanted
    assert confusions[0]["count"] == max(wanted.values())[0]


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        (lambda truth: NAMES[truth].title().replace(" ", "_"), ["--labels", "labels.txt"]),
        (lambda truth: f"n0{9 - truth}/images", ["--labels", "labels.txt"]),
        (lambda truth: f"{truth:03}", []),
        (lambda truth: truth + 8, ["--offset", -8]),
    ],
)
def test_ways_to_name_a_folder(folder, options):
    Path("labels.txt").write_text("".join(f"n0{9 - index} {name}, animal\n" for index, name in enumerate(NAMES)))
    draw(lambda number, truth: f"{folder(truth)}/{number}.JPEG")
    assert measured("data", *options)[1] == CORRECT


@pytest.mark.parametrize(
    ("head", "line", "arguments"),
    [
        ("", "all/a, {0:02}.png {1}\n", "data --list data/list.txt"),
        ("\ufefffile,label\r\n", '"all\\a, {0:02}.png",{2}\r\n', "data --list data/list.txt --labels labels.txt"),
        ("", "{1}\n", "data --list data/list.txt"),
        ("", "all/a, {0:02}.png\t{1}\n", "data/list.txt"),
        ("", "all/a, {0:02}.png {1}\n", "data --labels data/list.txt"),
    ],
)
def test_lists(head, line, arguments):
    draw(lambda number, _: f"all/a, {number:02}.png")
    Path("labels.txt").write_text("\n".join(NAMES))
    lines = (line.format(number, truth, NAMES[truth]) for number, truth in enumerate(TRUTHS))
    Path("data/list.txt").write_bytes((head + "".join(lines)).encode())
    assert measured(*arguments.split())[1] == CORRECT


def test_unreadable_pictures_are_reported_and_not_counted():
    draw(lambda number, truth: f"{truth}/{number}.png")
    Path("data/0/half.png").write_bytes(next(Path("data/0").iterdir()).read_bytes()[:45])
    Path("data/1/empty.jpg").touch()
    Path("data/2/gone.png").symlink_to("nowhere")
    for litter in (".DS_Store", "0/._1.png", "0/notes.txt"):
        Path("data", litter).write_text("litter")
    report, counts = measured("data")
    assert counts == CORRECT
    assert [it["file"] for it in report["unreadable"]] == ["data/0/half.png", "data/1/empty.jpg", "data/2/gone.png"]
    assert report["skipped"] == ["data/0/notes.txt"]
    assert "data/1/empty.jpg: the file is empty" in printed("accuracy", "model.onnx", "data", "--layout", "nchw")


def test_a_batch_that_is_open_only_in_name():
    draw(lambda number, truth: f"{truth}/{number}.png")
    nodes, ports = (
        [helper.make_node("Reshape", ["x", "row"], ["y"])],
        ({"x": ("uint8", ["n", 1, 2, 3])}, {"y": ("uint8", None)}),
    )
    report = reported("accuracy", save(model_of(nodes, *ports, {"row": np.array([1, -1])})), "data", "--layout", "nchw")
    assert (report["batch"], report["top1_correct"]) == (1, CORRECT[1])


def test_classes_that_are_one_off_get_a_hint():
    draw(lambda number, truth: f"{max(truth - 1, 0)}/{number}.png")
    assert measured("data")[0]["likely_offset"] == 1


def test_a_limit_spreads_over_the_classes():
    draw(lambda number, truth: f"{5 - truth}/{number}.png")
    report, (pictures, *_) = measured("data", "--limit", 15)
    assert pictures == 15 and len({it["truth"]["index"] for it in report["confusions"]}) > 3


@pytest.mark.parametrize(
    ("folder", "options", "words"),
    [
        (lambda truth: NAMES[truth % 2], "", "--labels"),
        (lambda truth: NAMES[truth].replace("cat", "cats"), "--labels labels.txt", "no label matches cats"),
        (lambda truth: truth + 1, "", 'class "6" is not among the model\'s 0 to 5'),
        (lambda truth: ".", "", "--list"),
        (lambda truth: ".", "--list labels.txt", "6 lines for 45 pictures"),
    ],
)
def test_classes_are_never_guessed(folder, options, words):
    Path("labels.txt").write_text("\n".join(NAMES))
    draw(lambda number, truth: f"{folder(truth)}/{number}.png")
    assert words in refused("accuracy", classifier(), "data", "--layout", "nchw", *options.split())
