//! The order of the policy's moves. Squares are `rank * 8 + file`, as the side to move sees the board.

use corten_host::Lazy;

/// How many logits a policy has.
pub const MOVES: usize = 1858;

/// Promotion to a knight counts as the plain move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promotion {
    Queen,
    Rook,
    Bishop,
}

/// A move as the policy knows it. Castling is the king taking its rook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub promotion: Option<Promotion>,
}

/// Steps in files and ranks, clockwise from straight ahead.
const DIRECTIONS: [[i64; 2]; 8] = [[0, 1], [1, 1], [1, 0], [1, -1], [0, -1], [-1, -1], [-1, 0], [-1, 1]];
const JUMPS: [[i64; 2]; 8] = [[1, 2], [2, 1], [2, -1], [1, -2], [-1, -2], [-2, -1], [-2, 1], [-1, 2]];

pub(super) static ALL: Lazy<Vec<Move>> = Lazy::new(|| {
    let plain = (0..64 * 64).map(|pair| Move { from: pair / 64, to: pair % 64, promotion: None });
    let plain = plain.filter(|step| step.plane().is_some());
    let last = plain.clone().filter(|step| step.from / 8 == 6 && step.to / 8 == 7 && step.offset()[0].abs() <= 1);
    let pieces = [Promotion::Queen, Promotion::Rook, Promotion::Bishop];
    plain.chain(last.flat_map(|step| pieces.map(|piece| Move { promotion: Some(piece), ..step }))).collect()
});

impl Move {
    /// The move's place among the logits, if any piece can make it.
    pub fn index(self) -> Option<usize> {
        let key = |step: &Self| (step.promotion.is_some(), step.from, step.to, step.promotion);
        ALL.binary_search_by_key(&key(&self), key).ok()
    }

    fn offset(self) -> [i64; 2] {
        let (from, to) = (self.from as i64, self.to as i64);
        [to % 8 - from % 8, to / 8 - from / 8]
    }

    /// The plane in which a convolutional policy has the move, if a queen or a knight can make it.
    pub(super) fn plane(self) -> Option<usize> {
        let offset = self.offset();
        if let Some(piece) = self.promotion {
            // The planes have the rook first and the queen last.
            return Some(64 + (offset[0] + 1) as usize * 3 + (piece as usize + 2) % 3);
        }
        let distance = offset[0].abs().max(offset[1].abs());
        let leads_there = |direction: &[i64; 2]| distance > 0 && direction.map(|step| step * distance) == offset;
        let slide = DIRECTIONS.iter().position(leads_there).map(|direction| direction * 7 + distance as usize - 1);
        slide.or_else(|| JUMPS.iter().position(|jump| *jump == offset).map(|jump| 56 + jump))
    }
}
