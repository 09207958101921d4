//! What the fuzz targets share. Any input may be refused; a panic, an abort or a hang is a fault.

mod allocator;
#[cfg(feature = "cpu")]
pub mod graphs;
mod small;

use std::path::Path;
use std::sync::Arc;

use corten::{Extent, Item, Memory, Model, Options, Port, Result, Tensor};
use corten_formats::Neighbours;
use corten_ir::bail;

pub use small::Small;

/// Declares a target. Outside the fuzzer it is a program that replays the files that it is given.
#[macro_export]
macro_rules! target {
    (|$bytes:ident| $body:expr) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|$bytes: &[u8]| {
            let _ = $body;
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args().skip(1) {
                let $bytes: &[u8] = &std::fs::read(&path)?;
                println!("{path}: {:?}", $body);
            }
            Ok(())
        }
    };
}

/// The kernels if this build has them, and else the reference loops.
pub fn options() -> Options {
    Options::default().with_backends([if cfg!(feature = "cpu") { "cpu" } else { "reference" }]).with_threads(1)
}

pub fn no_neighbours(name: &Path) -> Result<Arc<dyn Memory>> {
    bail!(Io, "there is no {}", name.display())
}

/// Parses a file of any format, and runs it if it is [`Small`].
pub fn load_and_run(file: &[u8], neighbours: Neighbours) -> Result<()> {
    let source = corten_formats::parse(Arc::new(file.to_vec()), Path::new("model"), neighbours)?;
    run(&Model::from_source(Box::new(Small(source)), &options())?)
}

/// Calls a model twice, with different open sizes, so that a plan is bound to sizes that it was not made for.
pub fn run(model: &Model) -> Result<()> {
    let call = |open: usize| {
        let inputs = model.inputs().iter().map(|port| Ok((&port.name, example(port, open)?)));
        model.run(inputs.collect::<Result<Vec<_>>>()?).map(drop)
    };
    call(2).and(call(3))
}

/// Small numbers, most of which are also valid indices and sizes.
fn example(port: &Port, open: usize) -> Result<Item<Tensor>> {
    let size = |extent: &Extent| if let Extent::Fixed(size) = extent { *size } else { open };
    let shape = port.shape.as_ref().map_or(vec![open], |shape| shape.iter().map(size).collect());
    small::afford(shape.iter().map(|&size| size as f64).product())?;
    let tensor = Tensor::from_fn(port.dtype, &shape, |index| (((index + 1) % open) as i64).into())?;
    Ok(if port.is_sequence { Item::Sequence(vec![tensor; open]) } else { Item::Tensor(tensor) })
}
