//! `corten chess`

use std::fmt;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use corten::Result;
use corten::chess::{Evaluation, Evaluator, Position};
use corten_tools::text::{rounded, section};
use serde::Serialize;

use crate::open::ModelArgs;

const TIME_PER_BATCH: Duration = Duration::from_millis(500);
const PLIES_PER_GAME: usize = 80;

/// Evaluate a chess position with an Lc0 network
#[derive(Args)]
#[command(after_help = "Examples:
  corten chess network.pb.gz --moves e2e4 c7c5
  corten chess network.pb.gz --fen '8/5k2/8/8/8/1K6/6p1/5N2 b - - 7 60'
  corten chess network.pb.gz --bench --batch 1,64,256")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// The position [default: the start]
    #[arg(long)]
    fen: Option<String>,

    /// Moves to make from there, as in UCI: e2e4, e1g1, a7a8q
    #[arg(long, value_name = "MOVE", num_args = 1.., value_delimiter = ',')]
    moves: Vec<String>,

    /// How many of the best moves to list [default: 5, or all with --json]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// Measure positions a second instead
    #[arg(long, conflicts_with_all = ["fen", "moves", "top"])]
    bench: bool,

    /// The batch sizes to measure
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,4,16,64,256", requires = "bench")]
    #[arg(value_parser = value_parser!(u16).range(1..=Evaluator::LARGEST_BATCH as i64))]
    batch: Vec<u16>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Report {
    Verdict(Verdict),
    Speeds { batches: Vec<Speed> },
}

#[derive(Serialize)]
pub(crate) struct Verdict {
    fen: String,
    q: f32,
    wdl: Option<[f32; 3]>,
    moves_left: Option<f32>,
    policy: Vec<Choice>,
    #[serde(skip)]
    position: Position,
}

#[derive(Serialize)]
struct Choice {
    r#move: String,
    probability: f32,
}

#[derive(Serialize)]
pub(crate) struct Speed {
    batch: u16,
    latency_ms: f64,
    positions_per_second: f64,
}

impl Command {
    pub fn execute(&self, json: bool) -> Result<Report> {
        let mut position: Position = self.fen.as_deref().unwrap_or("startpos").parse()?;
        self.moves.iter().flat_map(|names| names.split_whitespace()).try_for_each(|name| position.play(name))?;
        let evaluator = Evaluator::new(self.model.load()?)?;
        if self.bench {
            let batches = self.batch.iter().map(|&batch| measure(&evaluator, batch)).collect::<Result<_>>()?;
            return Ok(Report::Speeds { batches });
        }
        let Evaluation { q, wdl, moves_left, policy } = evaluator.evaluate(std::slice::from_ref(&position))?.remove(0);
        let best = policy.into_iter().take(self.top.unwrap_or(if json { usize::MAX } else { 5 }));
        let policy = best.map(|(r#move, probability)| Choice { r#move, probability }).collect();
        Ok(Report::Verdict(Verdict { fen: position.to_string(), q, wdl, moves_left, policy, position }))
    }
}

/// The median time from positions to policies, after one call that makes the plan.
fn measure(evaluator: &Evaluator, batch: u16) -> Result<Speed> {
    let positions = random_positions(batch.into())?;
    evaluator.evaluate(&positions)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < TIME_PER_BATCH {
        let before = Instant::now();
        evaluator.evaluate(&positions)?;
        times.push(before.elapsed());
    }
    times.sort();
    let seconds = times[times.len() / 2].as_secs_f64();
    Ok(Speed { batch, latency_ms: seconds * 1e3, positions_per_second: f64::from(batch) / seconds })
}

fn random_positions(count: usize) -> Result<Vec<Position>> {
    let (mut random, mut game, mut positions) = (fastrand::Rng::with_seed(0), Position::default(), Vec::new());
    for ply in 1..=count {
        positions.push(game.clone());
        match random.choice(game.legal_moves()).filter(|_| ply % PLIES_PER_GAME != 0) {
            Some(name) => game.play(&name)?,
            None => game = Position::default(),
        }
    }
    Ok(positions)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let row = |Speed { batch, latency_ms, positions_per_second }: &Speed| {
            [format!("batch {batch}"), rounded(*positions_per_second), format!("{} ms", rounded(*latency_ms))]
        };
        match self {
            Self::Verdict(verdict) => verdict.fmt(f),
            Self::Speeds { batches } => section(f, "Positions a second", batches.iter().map(row)),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { fen, q, wdl, moves_left, policy, position } = self;
        for (rank, squares) in (1..=8).rev().zip(position.diagram()) {
            writeln!(f, "  {rank} {}", String::from_iter(squares.iter().flat_map(|&letter| [' ', letter])))?;
        }
        writeln!(f, "     a b c d e f g h\n{fen}")?;
        let side = if position.is_white_to_move() { "White" } else { "Black" };
        if position.legal_moves().is_empty() {
            return writeln!(f, "{side} is {}", if position.is_check() { "checkmated" } else { "stalemated" });
        }
        let percent = |share: f32| format!("{:.1}%", share * 100.0);
        write!(f, "{side} to move: Q {q:+.3}")?;
        if let Some([win, draw, loss]) = wdl.map(|wdl| wdl.map(percent)) {
            write!(f, ", win {win}, draw {draw}, loss {loss}")?;
        }
        moves_left.iter().try_for_each(|plies| write!(f, ", {plies:.0} plies left"))?;
        writeln!(f)?;
        let row = |choice: &Choice| [choice.r#move.clone(), format!("{:>6}", percent(choice.probability))];
        section(f, "Best moves", policy.iter().map(row))
    }
}
