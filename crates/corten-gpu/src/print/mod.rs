//! Kernels as source text, one printer for each kind of driver.

pub mod opencl;
pub mod ptx;
#[cfg(feature = "wgpu")]
pub mod wgsl;

use corten_ir::Binary;

/// Appends a line to a `String`.
macro_rules! put {
    ($text:expr, $($format:tt)+) => {{
        use std::fmt::Write;
        writeln!($text, $($format)+).expect("a string takes any text");
    }};
}

use put;

/// The operator of C and its descendants.
fn symbol(op: Binary) -> &'static str {
    match op {
        Binary::Add => "+",
        Binary::Sub => "-",
        Binary::Mul => "*",
        Binary::Div => "/",
        Binary::Rem => "%",
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Xor => "^",
        Binary::ShiftLeft => "<<",
        Binary::ShiftRight => ">>",
        Binary::Equal => "==",
        Binary::Less => "<",
        Binary::LessOrEqual => "<=",
        _ => unreachable!("{op:?} is built from other operations"),
    }
}
