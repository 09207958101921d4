//! The operators, one family per file. An entry serves both PIR's operator and its forms in a `.pdmodel`.

/// Declares a file's table: see [`Operator`]. A lowering returns one value or a list of them.
macro_rules! operators {
    ($($names:literal $signature:literal => $lowering:expr,)+) => {
        pub(super) const OPERATORS: &[super::Operator] = &[$(super::Operator {
            names: $names,
            signature: $signature,
            lower: |graph, op| crate::lowering::apply($lowering, graph, op),
        },)+];
    };
}

mod activations;
mod arithmetic;
mod boxes;
mod constants;
mod control;
mod indexing;
mod norms;
mod reductions;
mod resize;
mod shapes;
mod windows;

use std::collections::HashMap;

use corten_host::Lazy;
use corten_ir::{Graph, Result, Value};

use super::call::Call;

const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activations::OPERATORS),
    ("Constants", constants::OPERATORS),
    ("Shapes", shapes::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reductions and sorting", reductions::OPERATORS),
    ("Convolution and pooling", windows::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Norms", norms::OPERATORS),
    ("Boxes", boxes::OPERATORS),
    ("Control flow", control::OPERATORS),
];

pub struct Operator {
    /// All that it is called.
    names: &'static str,
    /// PIR's operands in their order, then any attributes that were renamed. Each is the name that the lowering
    /// uses, then after a `|` those that a `.pdmodel` may use, of which the first given counts.
    signature: &'static str,
    pub lower: fn(&mut Graph, &Call) -> Result<Vec<Value>>,
}

impl Operator {
    /// Each argument's usual name, and all of its names.
    pub fn arguments(&self) -> impl Iterator<Item = (&'static str, impl Iterator<Item = &'static str>)> {
        self.signature.split(' ').map(|names| (names.split_once('|').map_or(names, |it| it.0), names.split('|')))
    }

    pub fn usual_name<'a>(&self, name: &'a str) -> &'a str {
        self.arguments().find_map(|(usual, mut all)| all.any(|own| own == name).then_some(usual)).unwrap_or(name)
    }
}

fn all() -> impl Iterator<Item = (&'static str, &'static str, &'static Operator)> {
    let entries = FAMILIES.iter().flat_map(|&(family, operators)| operators.iter().map(move |it| (family, it)));
    entries.flat_map(|(family, operator)| operator.names.split(' ').map(move |name| (family, name, operator)))
}

pub fn find(name: &str) -> Option<&'static Operator> {
    static BY_NAME: Lazy<HashMap<&str, &Operator>> =
        Lazy::new(|| all().map(|(_, name, operator)| (name, operator)).collect());
    BY_NAME.get(name).copied()
}

/// Every operator that Corten lowers, with its family.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    all().map(|(family, name, _)| (family, name))
}
