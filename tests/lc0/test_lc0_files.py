"""Headers, encodings and damage, on a small transformer with random weights."""

import gzip

import ml_dtypes
import numpy as np
import pytest

import corten
from builders import EXAMPLE, normal
from lc0_transformer import SIGNATURE, Transformer
from shared_data import shared
from wire import decode, encode

SMALL = Transformer(layers=2, width=16, ffn=24, heads=2, smolgen=8)
CODES = {1: 1, 2: 2, 3: 7, 4: 3, 5: 2, 6: 1, 7: 1, 8: 7, 10: 2}


def file(codes=CODES, weights=SMALL.weights):
    return SIGNATURE + encode({4: {2: codes}, 10: weights})


def answers(network):
    return np.concatenate(list(corten.load(network).run({"planes": normal(2, 112, 8, 8)}).values()), axis=1)


def recoded(message, recode):
    if isinstance(message, list):
        return [recoded(entry, recode) for entry in message]
    if not isinstance(message, dict):
        return message
    if not isinstance(message.get(3), bytes):
        return {field: recoded(value, recode) for field, value in message.items()}
    along = np.frombuffer(message[3], "<u2") / 65535
    return recode(message[1] * (1 - along) + message[2] * along)


@pytest.mark.parametrize(("code", "dtype"), [(2, np.float16), (3, ml_dtypes.bfloat16), (4, np.float32)])
def test_encodings(code, dtype):
    narrow = recoded(SMALL.weights, lambda x: {3: x.astype(dtype).tobytes(), 4: code})
    wide = recoded(SMALL.weights, lambda x: {3: x.astype(dtype).astype("<f4").tobytes(), 4: 4})
    np.testing.assert_array_equal(answers(file(weights=narrow)), answers(file(weights=wide)))
    np.testing.assert_allclose(answers(file(weights=narrow)), answers(file()), atol=30 * ml_dtypes.finfo(dtype).eps)


@pytest.mark.parametrize("old", [{3: 134}, {3: 6, 10: 0}])
def test_older_names_for_several_heads(old):
    np.testing.assert_array_equal(answers(file(CODES | old)), answers(file()))


def test_attention_body_marked_as_residual():
    net = decode(gzip.decompress(shared("lc0/synthetic/attn_smolgen.pb.gz").read_bytes()))
    codes = decode(decode(net[4][0])[2][0])
    old, new = codes | {3: 4, 8: 0, 9: 0, 10: 0}, codes | {3: 6, 8: 7, 9: 8, 10: 1}
    np.testing.assert_array_equal(answers(file(old, net[10])), answers(file(new, net[10])))


def test_no_header_means_classical():
    path = shared("lc0/synthetic/classical.pb.gz")
    weights = decode(gzip.decompress(path.read_bytes()))[10]
    np.testing.assert_array_equal(answers(SIGNATURE + encode({10: weights})), answers(path))


def test_what_a_network_says_of_itself():
    model = corten.load(gzip.compress(file()))
    assert (model.format, model.metadata) == ("Lc0", {"input_format": "1"})
    assert model.operators == {"encoder": 2, "smolgen": 2, "attention policy": 1}
    assert [port.name for port in model.outputs] == ["policy", "wdl", "moves_left"]


DAMAGED = {
    "download complete": gzip.compress(file())[:-500],
    "cut short": file()[:-500],
    "holds no weights": SIGNATURE,
    "network structure 9": file(CODES | {3: 9}),
    "input format 77": file(CODES | {1: 77}),
    "encoding 9": file(weights=SMALL.weights | {25: {3: b"ab", 4: 9}}),
    "embedding: its weights are missing": file(weights=SMALL.weights | {25: {}}),
    "embedding: cannot reshape": file(weights=SMALL.weights | {26: {3: b"abcd"}}),
    "encoder 0: the number of attention heads": file(weights=SMALL.weights | {28: 0}),
    "relative position": file(weights=SMALL.weights | {27: {1: {10: {3: b"ab"}}}}),
    "compressed with gzip": gzip.compress(b"something else"),
    "needs an Lc0 network, but this model is ONNX": EXAMPLE / "model.onnx",
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_refusals_name_the_cause(cause):
    with pytest.raises(corten.Error, match=cause):
        corten.chess.Evaluator(DAMAGED[cause])
