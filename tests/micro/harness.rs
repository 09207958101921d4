//! Runs each of `MODELS` on the calls in `N.in`, and writes the results to `N.out`.

use std::fs;

use corten_micro::{Model, Number, Result, Session};

include!("models.rs");

macro_rules! by_type {
    ($port:expr, $function:ident $arguments:tt) => {
        by_type!($port, $function $arguments, u8 i8 u16 i16 u32 i32 u64 i64 f32 f64)
    };
    ($port:expr, $function:ident $arguments:tt, $($number:ident)+) => {
        match $port.dtype {
            $(stringify!($number) => $function::<$number> $arguments,)+
            other => panic!("a port of {other}"),
        }
    };
}

fn fill<T: Number>(session: &mut Session, number: usize, given: &mut &[u8]) -> Result<()> {
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(session.input::<T>(number)?);
    bytes.copy_from_slice(given.split_off(..bytes.len()).unwrap());
    Ok(())
}

fn collect<T: Number>(session: &Session, number: usize, results: &mut Vec<u8>) -> Result<()> {
    results.extend(bytemuck::cast_slice::<T, u8>(session.output(number)?));
    Ok(())
}

/// Each call starts with a byte that says whether to reset first.
fn run(model: &Model, mut given: &[u8]) -> Result<Vec<u8>> {
    let (mut buffer, mut results) = (vec![0xa5; model.buffer_bytes + 1], Vec::new());
    let mut session = model.start(&mut buffer[1..])?;
    while let Some(&resets) = given.split_off_first() {
        if resets == 1 {
            session.reset();
        }
        for (number, port) in model.inputs.iter().enumerate() {
            by_type!(port, fill(&mut session, number, &mut given))?;
        }
        session.run()?;
        for (number, port) in model.outputs.iter().enumerate() {
            by_type!(port, collect(&session, number, &mut results))?;
        }
    }
    Ok(results)
}

fn main() -> std::io::Result<()> {
    for (number, model) in MODELS {
        match run(model, &fs::read(format!("{number}.in"))?) {
            Ok(results) => fs::write(format!("{number}.out"), results)?,
            Err(error) => fs::write(format!("{number}.error"), error.to_string())?,
        }
    }
    Ok(())
}
