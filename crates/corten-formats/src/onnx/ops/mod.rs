//! The operators, one family per file. To add one, write a function and name it in its file's table.

/// Declares a file's table. A lowering returns one value or a list of them.
macro_rules! operators {
    ($($name:literal => $lowering:expr,)+) => {
        pub(super) const OPERATORS: &[(&str, super::Lowering)] =
            &[$(($name, |graph, op| super::apply($lowering, graph, op)),)+];
    };
}

mod activations;
mod arithmetic;
mod constants;
mod control;
mod indexing;
mod norms;
mod products;
mod reductions;
mod shapes;
mod windows;

use std::collections::HashMap;
use std::sync::LazyLock;

use corten_ir::{Graph, Result};

use super::call::{Call, Results};

pub type Lowering = fn(&mut Graph, &Call) -> Result<Results>;

/// Operators outside the standard domain are named `domain.Name`.
const FAMILIES: &[(&str, &[(&str, Lowering)])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activations::OPERATORS),
    ("Constants", constants::OPERATORS),
    ("Shapes", shapes::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reductions", reductions::OPERATORS),
    ("Products", products::OPERATORS),
    ("Convolution and pooling", windows::OPERATORS),
    ("Norms", norms::OPERATORS),
    ("Control flow", control::OPERATORS),
];

fn apply<R: Into<Results>>(
    lowering: impl Fn(&mut Graph, &Call) -> Result<R>,
    graph: &mut Graph,
    op: &Call,
) -> Result<Results> {
    lowering(graph, op).map(Into::into)
}

pub fn find(domain: &str, name: &str) -> Option<Lowering> {
    static BY_NAME: LazyLock<HashMap<(&str, &str), Lowering>> = LazyLock::new(|| {
        let all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        all.map(|&(name, lowering)| (name.rsplit_once('.').unwrap_or(("", name)), lowering)).collect()
    });
    BY_NAME.get(&(domain, name)).copied()
}

/// Every operator that Corten lowers, with its family.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, operators)| operators.iter().map(move |&(name, _)| (family, name)))
}
