"""Positions, input formats and the command. Published move counts judge the rules."""

import numpy as np
import pytest

import corten
from builders import printed, refused, reported
from corten.chess import Evaluator
from lc0_transformer import SIGNATURE, Transformer
from wire import encode

SMALL = Transformer(layers=1, width=8, ffn=8, heads=2, smolgen=4)
START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"
KIWIPETE = "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1"
ROOK = "8/8/1K6/8/8/4k3/8/R7 w - - 20 80"
MATE = "startpos moves f2f3 e7e5 g2g4 d8h4"


def network(input_format=1):
    return Evaluator(SIGNATURE + encode({4: {2: {1: input_format, 3: 7, 4: 3, 5: 2, 10: 2}}, 10: SMALL.weights}))


def planes(input_format, position):
    return network(input_format).planes([position]).reshape(112, 64)


@pytest.mark.parametrize("input_format", [1, 2, 3, 4, 5, 132, 133])
@pytest.mark.parametrize(
    ("fen", "count"),
    [
        (KIWIPETE, 2039),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1", 264),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1", 191),
        ("bqnb1rkr/pp3ppp/3ppn2/2p5/5P2/P2P4/NPP1P1PP/BQ1BNRKR w HFhf - 2 9", 528),
        ("bqnb1rkr/pp3ppp/3ppn2/2p5/5P2/P2P4/NPP1P1PP/BQ1BNRKR w KQkq - 2 9", 528),
    ],
)
def test_every_legal_move_has_a_probability(fen, count, input_format):
    evaluator = network(input_format)
    replies = evaluator.evaluate((fen, [move]) for move in evaluator.evaluate([fen])[0].policy)
    assert sum(len(reply.policy) for reply in replies) == count
    assert [sum(reply.policy.values()) for reply in replies] == pytest.approx([1] * len(replies), abs=1e-5)


@pytest.mark.parametrize(
    "same",
    [
        [START, "startpos", f"position fen {START}\r\n", START[:-4], (START, []), (START, "")],
        ["startpos moves e2e4", (START, "e2e4"), (START, ["E2E4"]), [START, iter(["e2e4"])]],
        [(KIWIPETE, "e1g1 e8c8"), (KIWIPETE, "e1h1 e8a8")],
    ],
)
def test_ways_to_write_a_position(same):
    first, *others = network().planes(same)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("position", "cause"),
    [
        ("", "0 field"),
        (START.replace(" w ", " x "), "w or b"),
        (START.replace("k", "q", 1), "a king on each side"),
        ("k6K/8 w", "eight ranks"),
        ("k6R/8/8/8/8/8/8/K7 w", "out of check"),
        (ROOK.replace("- -", "K -"), "castling rights"),
        (START.replace(" - ", " e6 "), "en-passant"),
        (START.replace(" 0 ", " -1 "), "not a count"),
        ((START, "e2e5"), 'position 1: "e2e5" is not a legal move'),
        (f"{MATE} a2a3", "the legal moves are none"),
        (7, "a position is a FEN"),
    ],
)
def test_illegal_positions(position, cause):
    with pytest.raises(corten.InputError, match=cause):
        network().evaluate([START, position])


def test_lists_of_any_length():
    evaluator = network()
    assert evaluator.evaluate([]) == []
    assert evaluator.evaluate([MATE])[0].policy == {}
    many = evaluator.evaluate([START] * 1024 + [ROOK])
    assert len(many) == 1025
    assert many[-1].policy == pytest.approx(evaluator.evaluate([ROOK])[0].policy, abs=1e-6)
    with pytest.raises(corten.InputError, match="put a single one in a list"):
        evaluator.evaluate(START)


def test_what_each_input_format_changes():
    black = (KIWIPETE.replace("KQkq - 0", "Kq - 6"), "a1b1")
    assert planes(1, black)[104:, 0].tolist() == [1, 0, 0, 1, 1, 7, 0, 1]
    assert np.argwhere(planes(2, black)[104:108]).tolist() == [[0, 0], [1, 63]]
    last = {code: planes(code, black)[108:111, 0].tolist() for code in (2, 3, 4, 5, 132, 133)}
    count = np.float32(0.07)
    assert last == {
        2: [1, 7, 0],
        3: [0, 7, 0],
        4: [0, count, 0],
        5: [0, count, 0],
        132: [0, count, 1],
        133: [0, count, 1],
    }
    assert planes(1, ROOK.replace("20", "120"))[109, 0] == 120


def test_how_much_history_each_input_format_sees():
    def moments(code, position):
        return int(planes(code, position)[5:104:13].sum())

    shuffled, pushed = (ROOK, "a1a2 e3e4 a2a1 e4e3 a1a2 e3e4"), "startpos moves g1f3 g8f6 e2e3 b8c6"
    assert [moments(code, shuffled) for code in (1, 3, 5, 133)] == [8, 8, 3, 3]
    assert [moments(code, pushed) for code in (1, 2, 3, 5)] == [5, 5, 2, 1]
    assert moments(5, ROOK) == 1


def test_canonical_formats_see_all_eight_poses_alike():
    board = np.full((8, 8), "1")
    board[5, 5], board[0, 1], board[3, 0] = "K", "k", "R"
    poses = [np.rot90(side, turns) for side in (board, board.T) for turns in range(4)]
    fens = ["/".join(map("".join, pose)) + " w" for pose in poses]
    first, *others = network(3).planes(fens)
    np.testing.assert_array_equal(others, [first] * 7)


def test_command(tmp_path):
    path = tmp_path / "network.pb"
    path.write_bytes(SMALL.file())
    [want] = Evaluator(path).evaluate([(KIWIPETE, "e1g1")])
    report = reported("chess", path, "--fen", KIWIPETE, "--moves", "e1g1")
    assert report["fen"] == "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R4RK1 b kq - 1 1"
    assert report["q"] == pytest.approx(want.q)
    assert {entry["move"]: entry["probability"] for entry in report["policy"]} == pytest.approx(want.policy)
    assert printed("chess", path).startswith("  8  r n b q k b n r\n")
    assert printed("chess", path, "--fen", MATE).endswith("White is checkmated\n")
    assert [row["batch"] for row in reported("chess", path, "--bench", "--batch", "1,90")["batches"]] == [1, 90]
    assert "not a legal move" in refused("chess", path, "--moves", "e4")
