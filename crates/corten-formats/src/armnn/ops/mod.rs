//! The kinds of layer, one family per file. Each has its number in the file's union, and its descriptor's fields.

/// Declares a file's table. A lowering returns one value or a list of them.
macro_rules! layers {
    ($($code:literal $name:literal $($fields:expr)? => $lowering:expr,)+) => {
        pub(super) const LAYERS: &[super::Kind] = &[$(super::Kind {
            code: $code,
            name: $name,
            fields: layers!(@fields $($fields)?),
            lowering: |graph, op| crate::lowering::apply($lowering, graph, op),
        },)+];
    };
    (@fields) => { &[] };
    (@fields $fields:expr) => { &$fields };
}

mod arithmetic;
mod folds;
mod shapes;
mod windows;

use std::ops::Range;

use corten_ir::{Graph, Result, Value};

use super::call::Call;
use crate::flatbuffer::Field;

const CONSTANT: u8 = 5;
pub const DEPTHWISE: u8 = 7;
pub const INPUT: u8 = 9;
pub const OUTPUT: u8 = 11;
pub const SPLITTER: u8 = 33;

const LAYOUT: Field = Field::Byte("layout");
pub const LAYOUT_OR_FIRST: Field = Field::Byte("layout_or_first");

const FAMILIES: &[(&str, &[Kind])] = &[
    ("Arithmetic and logic", arithmetic::LAYERS),
    ("Shapes and indexing", shapes::LAYERS),
    ("Products, pooling and resizing", windows::LAYERS),
    ("Reductions, norms and boxes", folds::LAYERS),
];

pub struct Kind {
    pub code: u8,
    pub name: &'static str,
    pub fields: &'static [Field],
    pub lowering: fn(&mut Graph, &Call) -> Result<Vec<Value>>,
}

impl Kind {
    /// The fields of the layer's table that may hold tensors: all after the base and any descriptor.
    pub fn constants(&self) -> Range<usize> {
        if self.code == CONSTANT { 1..2 } else { 2..6 }
    }

    pub fn has_origins(&self) -> bool {
        matches!(self.name, "Concat" | "Merger" | "Splitter")
    }
}

pub fn find(code: u8) -> Option<&'static Kind> {
    FAMILIES.iter().flat_map(|(_, kinds)| *kinds).find(|kind| kind.code == code)
}

pub fn lacking_name(code: u8) -> String {
    let name = match code {
        35 => "Lstm",
        36 => "QuantizedLstm",
        39 => "Merge",
        40 => "Switch",
        54 => "StandIn",
        57 => "QLstm",
        64 => "UnidirectionalSequenceLstm",
        _ => return format!("number {code}"),
    };
    name.to_owned()
}

/// Every layer that Corten lowers, with its family.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, kinds)| kinds.iter().map(move |kind| (family, kind.name)))
}
