//! Runs an `int8` classifier on each input in `input.bin`, which stands in for a sensor. See `docs/bare-metal.md`.

#![no_std]
#![no_main]

mod measure;

use corten_micro::Result;
use semihosting::fs::File;
use semihosting::io::Read;
use semihosting::{println, process};

// `corten convert model.tflite src/model.rs` writes this, and it defines `MODEL`.
include!("model.rs");

#[cortex_m_rt::entry]
fn main() -> ! {
    let mut sensor = File::open(c"input.bin").expect("input.bin holds the inputs");
    if let Err(error) = classify(&mut sensor) {
        println!("error: {error}");
        process::exit(1);
    }
    println!("memory: {} bytes of buffer, {} in all", MODEL.buffer_bytes, measure::stack_bytes());
    process::exit(0)
}

fn classify(sensor: &mut File) -> Result<()> {
    let mut buffer = [0; MODEL.buffer_bytes];
    let mut session = MODEL.start(&mut buffer)?;
    while sensor.read_exact(bytemuck::cast_slice_mut(session.input::<i8>(0)?)).is_ok() {
        let (outcome, ticks) = measure::ticks(|| session.run());
        outcome?;
        println!("scores: {:?} in {ticks} ticks", session.output::<i8>(0)?);
    }
    Ok(())
}
