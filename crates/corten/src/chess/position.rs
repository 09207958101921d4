//! A position and the moves that led to it.

use std::fmt;
use std::str::FromStr;

use corten_ir::{Error, Result, bail, ensure, error};
use cozy_chess::{Board, Color, FenParseError, File, Move, Piece, Rank, Square, get_pawn_attacks};

const START: &str = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1";

/// The board at one point of a game.
#[derive(Clone, Debug)]
pub(super) struct Moment {
    pub board: Board,
    /// The file of a pawn that has just passed an enemy's, or the one that the FEN gave.
    pub en_passant: Option<File>,
    /// Plies since a capture or a pawn's move. The board's own count stops at 100.
    pub quiet_plies: u32,
    pub is_repetition: bool,
}

impl Moment {
    pub fn repeats(&self, other: &Self) -> bool {
        self.board.hash_without_ep() == other.board.hash_without_ep() && self.en_passant == other.en_passant
    }
}

/// A position with its history, which a network also sees.
///
/// Its text is a FEN or `startpos`, followed by any moves as in UCI: `startpos moves e2e4 c7c5`.
#[derive(Clone, Debug)]
pub struct Position {
    /// Oldest first, and never empty.
    pub(super) history: Vec<Moment>,
}

impl Default for Position {
    fn default() -> Self {
        Self::from_fen(START).expect("the game starts from a legal position")
    }
}

impl Position {
    /// The fields after the side to move may be left out. Chess960 may be in X-FEN or Shredder-FEN.
    pub fn from_fen(fen: &str) -> Result<Self> {
        let first = first_moment(fen).map_err(|error| error.within(format_args!("the FEN {fen:?}")))?;
        Ok(Self { history: vec![first] })
    }

    /// Makes a move, given in UCI's form. Castling may be `e1g1` or `e1h1`.
    pub fn play(&mut self, name: &str) -> Result<()> {
        let lower = name.to_ascii_lowercase();
        let is_named = |&step: &Move| self.name(step) == lower || step.to_string() == lower;
        let Some(step) = self.moves().into_iter().find(is_named) else {
            let legal = self.legal_moves();
            let legal = if legal.is_empty() { "none".to_owned() } else { legal.join(" ") };
            bail!(Input, "{name:?} is not a legal move in {self}; the legal moves are {legal}")
        };
        let Moment { mut board, quiet_plies, .. } = self.now().clone();
        board.play_unchecked(step);
        let side = board.side_to_move();
        let en_passant = board.en_passant().filter(|&file| {
            let attackers = get_pawn_attacks(Square::new(file, Rank::Sixth.relative_to(side)), !side);
            !attackers.is_disjoint(board.colored_pieces(side, Piece::Pawn))
        });
        let quiet_plies = if board.halfmove_clock() == 0 { 0 } else { quiet_plies.saturating_add(1) };
        let mut next = Moment { board, en_passant, quiet_plies, is_repetition: false };
        next.is_repetition = self.history.iter().rev().take(quiet_plies as usize).any(|past| past.repeats(&next));
        self.history.push(next);
        Ok(())
    }

    /// In UCI's form.
    pub fn legal_moves(&self) -> Vec<String> {
        self.moves().into_iter().map(|step| self.name(step)).collect()
    }

    pub fn is_white_to_move(&self) -> bool {
        self.now().board.side_to_move() == Color::White
    }

    pub fn is_check(&self) -> bool {
        !self.now().board.checkers().is_empty()
    }

    /// The pieces' letters as in a FEN, from the eighth rank down. An empty square is a dot.
    pub fn diagram(&self) -> [[char; 8]; 8] {
        let board = &self.now().board;
        let letter = |square| match (board.piece_on(square), board.color_on(square)) {
            (Some(piece), Some(Color::White)) => char::from(piece).to_ascii_uppercase(),
            (piece, _) => piece.map_or('.', char::from),
        };
        Rank::ALL.map(|rank| File::ALL.map(|file| letter(Square::new(file, rank.flip()))))
    }

    pub(super) fn now(&self) -> &Moment {
        &self.history[self.history.len() - 1]
    }

    /// Castling is the king taking its rook.
    pub(super) fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        self.now().board.generate_moves(|of_piece| {
            moves.extend(of_piece);
            false
        });
        moves
    }

    /// Castling from the usual squares is named by where the king lands. Elsewhere, that could be a plain move too.
    pub(super) fn name(&self, mut step: Move) -> String {
        let board = &self.now().board;
        if board.colors(board.side_to_move()).has(step.to) {
            let file = match (step.from.file(), step.to.file()) {
                (File::E, File::A) => File::C,
                (File::E, File::H) => File::G,
                (_, rook) => rook,
            };
            step.to = Square::new(file, step.to.rank());
        }
        step.to_string()
    }
}

fn first_moment(fen: &str) -> Result<Moment> {
    let fields: Vec<&str> = fen.split_whitespace().collect();
    ensure!((2..=6).contains(&fields.len()), Input, "it has {} field(s), where a FEN has 2 to 6", fields.len());
    let field = |number: usize, absent| fields.get(number).copied().unwrap_or(absent);
    let count = |text: &str| text.parse::<u32>().map_err(|_| error!(Input, "{text:?} is not a count of moves"));
    let (quiet_plies, turn) = (count(field(4, "0"))?, count(field(5, "1"))?.clamp(1, u16::MAX.into()));
    let parse = |castling: &str| {
        let fen = format!("{} {} {castling} {} 0 {turn}", fields[0], fields[1], field(3, "-"));
        Board::from_fen(&fen, true).map_err(|cause| match cause {
            FenParseError::InvalidSideToMove => error!(Input, "the side to move must be w or b"),
            FenParseError::InvalidCastlingRights => error!(Input, "its castling rights do not fit the kings and rooks"),
            FenParseError::InvalidEnPassant => error!(Input, "no pawn can just have passed its en-passant square"),
            _ => error!(
                Input,
                "it is no legal board of eight ranks with a king on each side and the waiting one out of check"
            ),
        })
    };
    let bare = parse("-")?;
    ensure!(fields[0].split('/').count() == 8, Input, "it does not have eight ranks");
    let board = parse(&String::from_iter(field(2, "-").chars().map(|right| rook_file(&bare, right))))?;
    Ok(Moment { en_passant: board.en_passant(), board, quiet_plies, is_repetition: false })
}

/// `K` and `Q` stand for the outermost rook on that side of the king.
fn rook_file(board: &Board, right: char) -> char {
    let side = if right.is_ascii_uppercase() { Color::White } else { Color::Black };
    let rooks = board.colored_pieces(side, Piece::Rook) & Rank::First.relative_to(side).bitboard();
    let (files, king) = (rooks.iter().map(Square::file), board.king(side).file());
    let rook = match right.to_ascii_lowercase() {
        'k' => files.filter(|&file| file > king).max(),
        'q' => files.filter(|&file| file < king).min(),
        _ => None,
    };
    let letter = rook.map_or(right, char::from);
    if side == Color::White { letter.to_ascii_uppercase() } else { letter }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut words = text.split_whitespace().skip_while(|&word| word == "position" || word == "fen");
        let fen = Vec::from_iter(words.by_ref().take_while(|&word| word != "moves")).join(" ");
        let mut position = if fen == "startpos" { Self::default() } else { Self::from_fen(&fen)? };
        words.try_for_each(|name| position.play(name))?;
        Ok(position)
    }
}

/// The FEN of the latest position.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Moment { board, quiet_plies, .. } = self.now();
        let is_usual = |side| {
            let rights = board.castle_rights(side);
            rights.long.is_none_or(|file| file == File::A) && rights.short.is_none_or(|file| file == File::H)
        };
        let fen = if Color::ALL.into_iter().all(is_usual) { format!("{board}") } else { format!("{board:#}") };
        write!(f, "{} {quiet_plies} {}", Vec::from_iter(fen.split(' ').take(4)).join(" "), board.fullmove_number())
    }
}
