"""Against the planes and outputs that Lc0 itself gave."""

import gzip
import json

import numpy as np
import pytest

import corten
from corten.chess import Evaluator
from lc0_transformer import SIGNATURE
from lc0_zoo import to_onnx
from shared_data import shared
from wire import encode

NETS = ["maia-1900", "meangirl-8", "classical", "se_attn_policy", "attn_smolgen", "attn_smolgen_f16", "bt4_like"]


def recorded(net):
    expected = json.loads(shared("lc0/expected.json").read_text())
    [(file, entry)] = [item for item in expected["nets"].items() if item[0].endswith(f"{net}.pb.gz")]
    positions = [(position["fen"], position["moves"]) for position in expected["positions"]]
    results = [entry["results"][position["name"]] for position in expected["positions"]]
    return shared(f"lc0/{file}"), positions, results, np.load(shared(f"lc0/raw/{net}.npz"))


def check(evaluator, net):
    _, positions, results, raw = recorded(net)
    np.testing.assert_array_equal(evaluator.planes(positions), raw["planes"])
    np.testing.assert_allclose(evaluator.model.run({"planes": raw["planes"]})["policy"], raw["logits"], 0, 1e-4)
    alone = [evaluator.evaluate([position])[0] for position in positions]
    for got, want in zip(evaluator.evaluate(positions) + alone, results * 2, strict=True):
        assert got.q == pytest.approx(want["q"], abs=1e-5)
        assert got.wdl == pytest.approx(want.get("wdl"), abs=1e-5)
        assert got.moves_left == pytest.approx(want.get("moves_left"), abs=1e-4)
        assert got.policy == pytest.approx({entry["move"]: entry["p"] for entry in want["policy"]}, abs=1e-5)
        assert list(got.policy.values()) == sorted(got.policy.values(), reverse=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("net", NETS)
def test_network(net, backend):
    check(Evaluator(recorded(net)[0], backend=backend), net)


def test_unpacked_and_embedded_onnx():
    network = gzip.decompress(recorded("maia-1900")[0].read_bytes())
    check(Evaluator(network), "maia-1900")
    fields = {1: to_onnx(network), 2: 1, 3: "planes", 5: "wdl", 6: "policy"}
    check(Evaluator(SIGNATURE + encode({4: {2: {1: 1, 3: 5}}, 11: fields})), "maia-1900")
    with pytest.raises(corten.ModelError, match='no output "other" for the policy'):
        Evaluator(SIGNATURE + encode({11: fields | {6: "other"}}))
