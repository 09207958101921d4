//! How a network sees the board: from the side to move, and for some input formats turned into a standard pose.

use cozy_chess::{BitBoard, Board, Color, File, Piece, Rank, Square};

/// Reflections of the files, then the ranks, then about the diagonal.
#[derive(Clone, Copy)]
pub(super) struct Symmetry {
    files: bool,
    ranks: bool,
    /// About the diagonal from a8 to h1.
    diagonal: bool,
    is_black: bool,
}

impl Symmetry {
    pub fn facing(side: Color) -> Self {
        Self { files: false, ranks: side == Color::Black, diagonal: false, is_black: side == Color::Black }
    }

    /// Brings the own king toward h1, as far as castling rights and pawns allow.
    pub fn canonical(board: &Board) -> Self {
        let side = board.side_to_move();
        let (mut symmetry, king) = (Self::facing(side), board.king(side));
        if Color::ALL.iter().map(|&side| board.castle_rights(side)).any(|rights| rights.long.or(rights.short).is_some())
        {
            return symmetry;
        }
        symmetry.files = king.file() < File::E;
        if !board.pieces(Piece::Pawn).is_empty() {
            return symmetry;
        }
        symmetry.ranks = king.rank() > Rank::Fourth;
        // With the king on the diagonal, the first set of pieces that the reflection changes decides.
        let kinds =
            [Piece::King, Piece::Queen, Piece::Rook, Piece::Knight, Piece::Bishop].map(|kind| board.pieces(kind));
        let sets = [king.bitboard(), board.occupied(), board.colors(side)].into_iter().chain(kinds);
        let reflected = Self { diagonal: true, ..symmetry };
        let is_smaller = sets.clone().map(|set| reflected.mask(set)).lt(sets.map(|set| symmetry.mask(set)));
        if is_smaller { reflected } else { symmetry }
    }

    /// Lc0 does not reflect moves about the diagonal as it does the board. It turns them half way round instead.
    pub fn for_moves(self) -> Self {
        if self.diagonal { Self { files: true, ranks: !self.is_black, diagonal: false, ..self } } else { self }
    }

    pub fn square(self, square: Square) -> usize {
        let reflect = |line: usize, wanted: bool| if wanted { 7 - line } else { line };
        let (file, rank) = (reflect(square.file() as usize, self.files), reflect(square.rank() as usize, self.ranks));
        if self.diagonal { 63 - (file * 8 + rank) } else { rank * 8 + file }
    }

    fn mask(self, squares: BitBoard) -> u64 {
        squares.iter().map(|square| 1 << self.square(square)).sum()
    }
}
