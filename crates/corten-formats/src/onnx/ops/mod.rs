//! The operators, one family per file. To add one, write a function and name it in its file's table.

/// Declares a file's table. A lowering returns one value or a list of them.
macro_rules! operators {
    ($($name:literal => $lowering:expr,)+) => {
        pub(super) const OPERATORS: &[(&str, super::Lowering)] =
            &[$(($name, |graph, op| crate::lowering::apply($lowering, graph, op)),)+];
    };
}

mod activations;
mod arithmetic;
mod attention;
mod casts;
mod constants;
mod control;
mod convolutions;
mod fused_attention;
mod indexing;
mod losses;
mod norms;
mod packed_weights;
mod packing;
mod pools;
mod products;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod regions;
mod resize;
mod searching;
mod sequences;
mod shapes;
mod signals;
mod windows;

use std::collections::HashMap;

use corten_host::Lazy;
use corten_ir::{Graph, Result};

use super::attributes::{Attribute, Attributes};
use super::call::{Call, Item};
use super::tensors;

pub type Lowering = fn(&mut Graph, &Call) -> Result<Vec<Item>>;

/// Operators outside the standard domain are named `domain.Name`.
const FAMILIES: &[(&str, &[(&str, Lowering)])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activations::OPERATORS),
    ("Casts", casts::OPERATORS),
    ("Constants", constants::OPERATORS),
    ("Shapes", shapes::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Searching and sorting", searching::OPERATORS),
    ("Reductions", reductions::OPERATORS),
    ("Products", products::OPERATORS),
    ("Convolution", convolutions::OPERATORS),
    ("Pooling", pools::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Grids, regions and boxes", regions::OPERATORS),
    ("Norms", norms::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Fused attention", fused_attention::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Signals", signals::OPERATORS),
    ("Quantised activations", quantized::OPERATORS),
    ("Packing", packing::OPERATORS),
    ("Packed weights", packed_weights::OPERATORS),
    ("Losses", losses::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optionals", sequences::OPERATORS),
];

pub fn find(domain: &str, name: &str) -> Option<Lowering> {
    static BY_NAME: Lazy<HashMap<(&str, &str), Lowering>> = Lazy::new(|| {
        let all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        all.map(|&(name, lowering)| (name.rsplit_once('.').unwrap_or(("", name)), lowering)).collect()
    });
    BY_NAME.get(&(domain, name)).copied()
}

/// Options of `com.microsoft` operators that Corten lacks, when they are switched on.
const LACKING_OPTIONS: &[(&str, &[&str])] = &[
    ("Attention", &["do_rotary", "past_present_share_buffer"]),
    ("GroupQueryAttention", &["kv_cache_bit_width", "qk_output", "sliding_window_cache"]),
    ("MatMulNBits", &["weight_prepacked"]),
    ("QAttention", &["do_rotary", "past_present_share_buffer"]),
    ("RotaryEmbedding", &["is_packed_batching"]),
];

/// What a node's attributes ask for that Corten lacks.
pub fn lacking_attributes(domain: &str, name: &str, attributes: &Attributes) -> Vec<String> {
    let options = LACKING_OPTIONS.iter().filter(|(own, _)| domain == "com.microsoft" && *own == name);
    let lacks = |key: &str| options.clone().any(|(_, options)| options.contains(&key));
    let lacking = attributes.iter().filter_map(|(key, attribute)| match (key.as_str(), attribute) {
        ("value_string" | "value_strings", _) => Some("tensors of strings".to_owned()),
        (_, Attribute::Ints(values)) if values.iter().all(|&value| value == 0) => None,
        ("to" | "dtype", Attribute::Ints(codes)) => tensors::dtype(codes[0]).err().map(|error| error.to_string()),
        _ => lacks(key).then(|| format!("operator {domain}.{name} with {key}")),
    });
    lacking.collect()
}

/// Whether the operator may ask for [`Call::seed`].
pub fn is_random(name: &str) -> bool {
    name.starts_with("Random") || matches!(name, "Bernoulli" | "Dropout" | "Multinomial")
}

/// Every operator that Corten lowers, with its family.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, operators)| operators.iter().map(move |&(name, _)| (family, name)))
}
