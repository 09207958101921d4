//! Kernels as source text, one printer for each kind of driver.

pub mod opencl;
pub mod ptx;

/// Appends a line to a `String`.
macro_rules! put {
    ($text:expr, $($format:tt)+) => {{
        use std::fmt::Write;
        writeln!($text, $($format)+).expect("a string takes any text");
    }};
}

use put;
