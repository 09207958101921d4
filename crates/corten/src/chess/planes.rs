//! Positions as a network's input planes, and moves as places in its policy.

use corten_formats::lc0::{self, Promotion};
use corten_host::Lazy;
use corten_ir::{Result, bail};
use cozy_chess::{BitBoard, Color, File, Move, Piece, Rank, Square};

use super::position::{Moment, Position};
use super::symmetry::Symmetry;

/// How many moments a network sees.
const MOMENTS: usize = 8;
/// Six kinds of piece for each side, and whether the moment is a repetition.
const PLANES_PER_MOMENT: usize = 13;

static START: Lazy<Moment> = Lazy::new(|| Position::default().now().clone());

/// Each input format adds to the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Generation {
    Classical,
    /// Castling rights are the rooks' squares.
    RookSquares,
    /// The board is turned to a standard pose, and the history holds only what could still be repeated.
    Canonical,
    /// The fifty-move count is in hundreds.
    Hectoplies,
    /// The history holds only repetitions.
    Repetitions,
}

#[derive(Clone, Copy)]
pub(super) struct InputFormat {
    generation: Generation,
    /// A draw counts for Black, so the network must know its colour.
    is_armageddon: bool,
}

impl InputFormat {
    pub fn numbered(code: &str) -> Result<Self> {
        let generation = match code {
            "1" => Generation::Classical,
            "2" => Generation::RookSquares,
            "3" => Generation::Canonical,
            "4" | "132" => Generation::Hectoplies,
            "5" | "133" => Generation::Repetitions,
            _ => bail!(Unsupported, "Lc0's input format {code}"),
        };
        Ok(Self { generation, is_armageddon: matches!(code, "132" | "133") })
    }

    fn is_canonical(self) -> bool {
        self.generation >= Generation::Canonical
    }

    pub fn symmetry(self, position: &Position) -> Symmetry {
        let board = &position.now().board;
        if self.is_canonical() { Symmetry::canonical(board) } else { Symmetry::facing(board.side_to_move()) }
    }

    /// Writes a position into planes that are all zero.
    pub fn encode(self, position: &Position, planes: &mut [[f32; 64]]) {
        let (now, symmetry) = (position.now(), self.symmetry(position));
        let (board, side) = (&now.board, now.board.side_to_move());
        let mut mark = |plane: usize, squares: BitBoard, value: f32| {
            squares.iter().for_each(|square| planes[plane][symmetry.square(square)] = value);
        };
        let all_if = |holds: bool| if holds { BitBoard::FULL } else { BitBoard::EMPTY };
        let on = |file: Option<File>, rank: Rank, side: Color| {
            file.map_or(BitBoard::EMPTY, |file| Square::new(file, rank.relative_to(side)).bitboard())
        };

        for (first, (moment, is_filler)) in (0..).step_by(PLANES_PER_MOMENT).zip(self.moments(position)) {
            let pieces = [side, !side].into_iter().flat_map(|owner| Piece::ALL.map(|kind| (owner, kind)));
            for (plane, (owner, kind)) in (first..).zip(pieces) {
                let mut squares = moment.board.colored_pieces(owner, kind);
                // An en-passant square tells the move before.
                if is_filler && kind == Piece::Pawn && owner != moment.board.side_to_move() {
                    squares ^= on(moment.en_passant, Rank::Fourth, owner) | on(moment.en_passant, Rank::Second, owner);
                }
                mark(plane, squares, 1.0);
            }
            mark(first + PLANES_PER_MOMENT - 1, all_if(moment.is_repetition), 1.0);
        }

        let first = MOMENTS * PLANES_PER_MOMENT;
        for (offset, owner) in [(0, side), (2, !side)] {
            let rights = board.castle_rights(owner);
            for (plane, rook) in (first..).zip([rights.long, rights.short]) {
                match self.generation {
                    Generation::Classical => mark(plane + offset, all_if(rook.is_some()), 1.0),
                    _ => mark(plane, on(rook, Rank::First, owner), 1.0),
                }
            }
        }
        let is_black = all_if(side == Color::Black);
        mark(first + 4, if self.is_canonical() { on(now.en_passant, Rank::Eighth, side) } else { is_black }, 1.0);
        let unit = if self.generation >= Generation::Hectoplies { 100.0 } else { 1.0 };
        mark(first + 5, BitBoard::FULL, now.quiet_plies as f32 / unit);
        mark(first + 6, is_black & all_if(self.is_armageddon), 1.0);
        mark(first + 7, BitBoard::FULL, 1.0);
    }

    /// What the network sees, newest first, and whether each only stands in for history that is unknown.
    fn moments(self, position: &Position) -> Vec<(&Moment, bool)> {
        let (now, oldest) = (position.now(), &position.history[0]);
        let fillers = if oldest.repeats(&START) { 0 } else { MOMENTS };
        let known = position.history.iter().rev().skip(1).map(|moment| (moment, false));
        let (mut seen, mut later) = (vec![(now, false)], now);
        for (moment, is_filler) in known.chain(std::iter::repeat_n((oldest, true), fillers)) {
            let same_rights = Color::ALL.map(|side| moment.board.castle_rights(side) == now.board.castle_rights(side));
            let can_recur = later.quiet_plies > 0 && moment.en_passant.is_none() && same_rights == [true; 2];
            if seen.len() == MOMENTS || (self.is_canonical() && !can_recur) {
                break;
            }
            if self.generation < Generation::Repetitions || moment.is_repetition {
                seen.push((moment, is_filler));
            }
            later = moment;
        }
        seen
    }
}

/// Where a legal move is among the policy's logits.
pub(super) fn policy_index(step: Move, symmetry: Symmetry) -> usize {
    let promotion = match step.promotion {
        Some(Piece::Queen) => Some(Promotion::Queen),
        Some(Piece::Rook) => Some(Promotion::Rook),
        Some(Piece::Bishop) => Some(Promotion::Bishop),
        _ => None,
    };
    let seen = lc0::Move { from: symmetry.square(step.from), to: symmetry.square(step.to), promotion };
    seen.index().expect("the policy has every legal move")
}
