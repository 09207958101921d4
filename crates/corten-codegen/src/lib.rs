//! Writes a graph of fixed sizes as Rust for `corten-micro`, the runtime for microcontrollers.
//!
//! A step is one loop that fills one tensor, and computes in place all that need not be stored. So a quantised layer
//! reads bytes and writes bytes, though its graph is in `int64`; and the firmware holds no code that it does not run.

#![forbid(unsafe_code)]

mod element;
mod prepare;
mod program;
mod scalar;
mod schedule;
mod tables;

use std::fmt::Write;
use std::ops::Range;

use corten_ir::{Graph, Port, Result, Value, ensure, evaluate_shape};

use self::program::{ALIGNMENT, Program};
use self::scalar::rust_type;
use self::tables::Tables;

/// Heads the list of what stands in the way.
pub const REFUSAL: &str = "the model uses what Corten cannot run on bare metal:";

const PREAMBLE: &str = "// A model for the crate corten-micro, written by Corten ";
const OPENING: &str = "pub use generated::MODEL;

#[rustfmt::skip]
#[allow(unused, clippy::all, clippy::pedantic)]
mod generated {
use corten_micro::{Model, Number, Port, Result, kernels::*, memory::*, real::*};
";

/// `first` is the model's first call. If it keeps state, that follows its outputs, and `later` is every other call,
/// which takes the state after its inputs.
pub fn write(first: &Graph, later: Option<&Graph>, inputs: &[Port], outputs: &[Port]) -> Result<String> {
    let mut tables = Tables::default();
    let mut programs = vec![Program::of(first, "first", &mut tables)?];
    programs.extend(later.map(|later| Program::of(later, "later", &mut tables)).transpose()?);
    let mut end = programs.iter().map(|program| program.bytes).max().unwrap_or(0);

    // Each of two programs has a plan of its own, so their ports and state lie beyond both, and are copied.
    let mut beyond = |bytes: &Range<usize>| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start + bytes.len();
        start..end
    };
    let (mut given, mut returned) = (programs[0].inputs.clone(), programs[0].outputs.clone());
    let body = match &programs[..] {
        [first, later] => {
            (given, returned) = (given.iter().map(&mut beyond).collect(), returned.iter().map(&mut beyond).collect());
            given.extend_from_slice(&returned[outputs.len()..]);
            let [first, later] = [first, later].map(|program| program.calls_between(&given, &returned));
            format!("    if is_first {{\n{first}    }} else {{\n{later}    }}\n")
        }
        _ => programs[0].calls(),
    };
    ensure!(end < 1 << 31, Unsupported, "{REFUSAL}\n  a buffer of {end} bytes");

    let inputs = ports(first, inputs, &program::inputs_of(first), &given)?;
    let outputs = ports(first, outputs, &first.outputs, &returned)?;
    let (version, buffer_bytes) = (env!("CARGO_PKG_VERSION"), end + ALIGNMENT - 1);
    let steps: String = programs.iter().map(|program| &*program.steps).collect();
    Ok(format!(
        "{PREAMBLE}{version}.

{OPENING}
pub const MODEL: Model = Model {{
    buffer_bytes: {buffer_bytes},
    inputs: &[\n{inputs}    ],
    outputs: &[\n{outputs}    ],
    compute,
}};

fn compute(buffer: &mut [u8], is_first: bool) -> Result<()> {{
{body}    Ok(())
}}
{steps}{tables}}}
"
    ))
}

fn ports(graph: &Graph, ports: &[Port], values: &[Value], places: &[Range<usize>]) -> Result<String> {
    let mut text = String::new();
    for ((Port { name, quantization, .. }, &value), bytes) in ports.iter().zip(values).zip(places) {
        let (dtype, shape) = (rust_type(graph.dtype(value))?, evaluate_shape(graph.shape(value), &[]));
        let quantization = quantization.map(|own| (own.scale.0 as f32, own.zero_point));
        let fields = format!("name: {name:?}, dtype: {dtype:?}, shape: &{shape:?}, quantization: {quantization:?}");
        let _ = writeln!(text, "        Port {{ {fields}, bytes: {bytes:?} }},");
    }
    Ok(text)
}
