"""Each output of Corten's operator tests as a model of its own, as written by the Paddles that docs/paddle.md names."""

from seeding import ROOT, keep  # isort: skip

import json
import os
import subprocess
import tempfile
from pathlib import Path

from test_paddle_files import COMPARE, GROW, LOOP, pdmodel

from wire import decode, encode


def needed(operators, last, reads, sets, stays):
    """The operators that `last` depends on, and those that must stay."""
    wanted, kept = set(reads(last)), [last]
    for operator in reversed(operators):
        if stays(operator) or wanted & set(sets(operator)):
            wanted |= set(reads(operator))
            kept.insert(0, operator)
    return kept


def pir_slices(content):
    def values(part, key):
        """Inner blocks read the values around them."""
        own = [value["%"] for value in part.get(key, []) if "%" in value]
        inner = [op for region in part.get("regions", []) for op in region["blocks"][0]["ops"]]
        return own + [value for op in inner for value in values(op, key)]

    def is_parameter(op):
        return op["#"] == "p"

    model = json.loads(content, object_hook=lambda part: {key: part[key] for key in part if key != "OA"})
    block = model["program"]["regions"][0]["blocks"][0]
    operators = block["ops"]
    for fetch in [op for op in operators if op["#"] == "1.fetch"]:
        block["ops"] = needed(operators, fetch, lambda op: values(op, "I"), lambda op: values(op, "O"), is_parameter)
        yield json.dumps(model, separators=(",", ":")).encode()


def pdmodel_slices(content):
    def names(operator, side):
        return [name for link in operator.get(side, []) for name in decode(link).get(2, [])]

    def bare(operator):
        return operator | {4: [own for own in operator.get(4, []) if not decode(own)[1][0].startswith(b"op_")]}

    main, *inner = map(decode, decode(content)[1])
    operators, inner = (
        [bare(decode(op)) for op in main[4]],
        [it | {3: [], 4: [*map(bare, map(decode, it[4]))]} for it in inner],
    )
    variables = [own for own in main[3] if decode(own).get(3) == [1] or decode(own)[1] == [b"x"]]
    for fetch in [op for op in operators if op[3] == [b"fetch"]]:
        others = [op for op in operators if op[3] != [b"fetch"]]
        kept = needed(others, fetch, lambda op: names(op, 1), lambda op: names(op, 2), lambda _: bool(inner))
        result = [own for own in main[3] if decode(own)[1] == names(fetch, 1)]
        yield encode({1: [main | {3: variables + result, 4: kept}, *inner]})


def keep_folder(folder):
    for pattern, slices in [("*.json", pir_slices), ("*.pdmodel", pdmodel_slices)]:
        for graph in folder.rglob(pattern):
            weights = b"".join(path.read_bytes() for path in graph.parent.glob("*.pdiparams"))
            keep(part + b"\nweights\n" + weights for part in slices(graph.read_bytes()))


with tempfile.TemporaryDirectory() as scratch:
    pdmodel(Path(scratch), [*COMPARE, LOOP], [GROW, *COMPARE])
    for name in {"CORTEN_PADDLE2_PYTHON", "CORTEN_PADDLE3_PYTHON"} & set(os.environ):
        subprocess.run([os.environ[name], ROOT / "tests/paddle/paddle_cases.py", Path(scratch, name)], check=True)
    keep_folder(Path(scratch))
