//! Runs a model of one input, from that input's bytes to those of each output in turn. Open sizes are taken as 1.
//!
//! `cargo run --example raw MODEL < input.bin > outputs.bin`
//!
//! It builds far sooner than the `corten` command, so the tests on emulated processors use it.

use std::error::Error;
use std::io::{Read, Write, stdin, stdout};
use std::sync::Arc;

use corten::{Extent, Model, Options, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::load(std::env::args_os().nth(1).ok_or("usage: raw MODEL")?, &Options::default())?;
    let [port] = model.inputs() else { return Err("the model must have one input".into()) };
    let size = |extent: &Extent| if let Extent::Fixed(size) = extent { *size } else { 1 };
    let shape: Vec<usize> = port.shape.iter().flatten().map(size).collect();

    let mut bytes = Vec::new();
    stdin().read_to_end(&mut bytes)?;
    let input = Tensor::from_memory(port.dtype, &shape, Arc::new(bytes), 0)?;
    for (_, output) in model.run([(&port.name, input)])?.iter() {
        stdout().write_all(output.bytes())?;
    }
    Ok(stdout().flush()?)
}
