"""Evaluates chess positions with a network of Leela Chess Zero's.

evaluator = corten.chess.Evaluator("network.pb.gz")
[result] = evaluator.evaluate(["startpos moves e2e4 c7c5"])
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from corten._core import encode_positions, evaluate_positions
from corten._errors import InputError
from corten._model import load

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["Evaluation", "Evaluator", "Position"]

Position = str | tuple[str, str | Sequence[str]]
"""A FEN or "startpos", with any moves either after the word "moves" or as the second of a pair."""


class Evaluation(NamedTuple):
    """What a network thinks of a position, for the side to move.

    `q` is the expected score, from -1 to 1. `wdl` and `moves_left` are None if the network has no such head. `policy`
    maps each legal move in UCI's form to its probability, likeliest first.
    """

    q: float
    wdl: tuple[float, float, float] | None
    moves_left: float | None
    policy: dict[str, float]


class Evaluator:
    """An Lc0 network, opened with the options of `corten.load`. Any number of threads may use it at once."""

    def __init__(self, path: str | os.PathLike[str] | bytes, **load_options: Any) -> None:
        self.model = load(path, **load_options)
        self.evaluate([])  # refuses any other kind of model

    def evaluate(self, positions: Iterable[Position]) -> list[Evaluation]:
        """One result for each position."""
        results = evaluate_positions(self.model, _texts(positions))
        return [Evaluation(q, wdl, moves_left, dict(policy)) for q, wdl, moves_left, policy in results]

    def planes(self, positions: Iterable[Position]) -> NDArray[np.float32]:
        """What `self.model` takes for these positions: an array [positions, 112, 8, 8]."""
        return encode_positions(self.model, _texts(positions))


def _texts(positions: object) -> list[str]:
    if isinstance(positions, str) or not isinstance(positions, Iterable):
        raise InputError(f"expected a list of positions, got {type(positions).__name__}: put a single one in a list")
    return [_text(position) for position in positions]


def _text(position: object) -> str:
    match position:
        case str():
            return position
        case [str(fen), str(moves)]:
            return f"{fen} moves {moves}"
        case [str(fen), Iterable() as moves]:
            return f"{fen} moves {' '.join(map(str, moves))}"
    raise InputError(f"a position is a FEN, or a pair of a FEN and moves, not {position!r}")
