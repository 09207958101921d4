//! The operators, one family per file. To add one, write a function and name it in its file's table.

/// Declares a file's table: each operator's code, name, options and lowering.
macro_rules! operators {
    ($($code:tt $name:literal $($fields:expr)? => $lowering:expr,)+) => {
        pub(super) const OPERATORS: &[super::Operator] = &[$(super::Operator {
            code: $code,
            name: $name,
            fields: operators!(@fields $($fields)?),
            lowering: |graph, op| crate::lowering::apply($lowering, graph, op),
        },)+];
    };
    (@fields) => { &[] };
    (@fields $fields:expr) => { &$fields };
}

pub(super) mod activations;
mod arithmetic;
mod control;
mod conversions;
mod detection;
mod indexing;
mod mediapipe;
mod products;
mod recurrent;
mod reductions;
mod shapes;
mod windows;

use corten_ir::{Graph, Result, Value, ensure};

use super::call::Call;
use super::model::{Node, Spec};
use crate::flatbuffer::Field;

/// The code of the operators that go by their names.
pub const CUSTOM: i32 = 32;

pub struct Operator {
    pub code: i32,
    pub name: &'static str,
    pub fields: &'static [Field],
    /// Each result is then converted to the type that the file declares, and quantised if it is real.
    pub lowering: fn(&mut Graph, &Call) -> Result<Vec<Value>>,
}

const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Conversions", conversions::OPERATORS),
    ("Activations and norms", activations::OPERATORS),
    ("Shapes", shapes::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reductions and transforms", reductions::OPERATORS),
    ("Convolution and products", products::OPERATORS),
    ("Pooling and resizing", windows::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Control flow and variables", control::OPERATORS),
    ("Detection", detection::OPERATORS),
    ("MediaPipe", mediapipe::OPERATORS),
];

/// The operator, or else its name for an error message.
pub fn find(code: i32, custom_name: &str) -> Result<&'static Operator, String> {
    let mut all = FAMILIES.iter().flat_map(|(_, operators)| *operators);
    all.find(|operator| operator.code == code && (code != CUSTOM || operator.name == custom_name)).ok_or_else(|| {
        match code {
            CUSTOM if custom_name == "edgetpu-custom-op" => {
                "edgetpu-custom-op (use the file from before the Edge TPU compiler)".into()
            }
            CUSTOM if custom_name.starts_with("Flex") => format!("{custom_name} (a TensorFlow operator)"),
            CUSTOM => format!("{custom_name} (custom)"),
            10 | 136..=139 => "the HASHTABLE operators".into(),
            15 => "LSH_PROJECTION".into(),
            30 => "SKIP_GRAM".into(),
            33 => "EMBEDDING_LOOKUP_SPARSE".into(),
            46 => "BIDIRECTIONAL_SEQUENCE_RNN".into(),
            146 | 148 | 149 => "the random operators".into(),
            162..=209 => format!("StableHLO's builtin {code}"),
            _ => format!("builtin {code}"),
        }
    })
}

/// Whether an operator calls another subgraph, or shares a resource with one.
pub fn reaches_other_subgraphs(operator: &Operator) -> bool {
    control::OPERATORS.iter().any(|own| own.code == operator.code)
}

/// Besides control flow, these know that a complex tensor has one more axis than the file says, or need not.
const TAKE_COMPLEX: &str = "ADD SUB MUL NEG CAST REAL IMAG COMPLEX_ABS SHAPE RANK ZEROS_LIKE FILL RESHAPE SQUEEZE \
    EXPAND_DIMS TRANSPOSE CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE STRIDED_SLICE REVERSE_V2 PAD MIRROR_PAD TILE \
    BROADCAST_TO GATHER_ND";

/// Refuses what a node's lowering would otherwise misread.
pub fn check(Node { operator, inputs, options, .. }: &Node, specs: &[Spec]) -> Result<()> {
    if inputs.iter().flatten().any(|&input| specs[input].is_complex) {
        let is_taken = reaches_other_subgraphs(operator) || TAKE_COMPLEX.split(' ').any(|name| name == operator.name);
        ensure!(is_taken, Unsupported, "it does not take complex numbers");
    }
    // Outside recurrent layers, LiteRT's kernels refuse all but the limits, or leave them out against the schema.
    let (activation, is_recurrent) =
        (options.int("activation"), recurrent::OPERATORS.iter().any(|own| own.code == operator.code));
    let last = if is_recurrent { recurrent::SIGN_BIT } else { activations::RELU6 };
    ensure!((0..=last).contains(&activation), Unsupported, "it cannot have the fused activation {activation}");
    Ok(())
}

/// Every operator that Corten lowers, with its family.
pub fn operators() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().flat_map(|&(family, operators)| operators.iter().map(move |operator| (family, operator.name)))
}
