//! Times a model on zeros, as `examples/c/run.c` does. Open sizes are taken as 1.
//!
//! `cargo run --release --example timing MODEL CALLS`

use std::error::Error;
use std::time::Instant;

use corten::{Model, Options, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, calls] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: timing MODEL CALLS".into());
    };
    let (model, calls) = (Model::load(path, &Options::default())?, calls.parse::<u32>()?);
    let mut inputs = Vec::new();
    for port in model.inputs() {
        let shape = Vec::from_iter(port.shape.iter().flatten().map(|extent| extent.as_fixed().unwrap_or(1)));
        inputs.push((&port.name, Tensor::filled(port.dtype, &shape, |_| Ok(()))?));
    }
    model.run(inputs.iter().cloned())?;
    let start = Instant::now();
    for _ in 0..calls {
        model.run(inputs.iter().cloned())?;
    }
    println!("{:.4} ms a call", start.elapsed().as_secs_f64() * 1e3 / f64::from(calls));
    Ok(())
}
