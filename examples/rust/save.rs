//! Runs a model once, on zeros, and saves it with the graph that this made: `save MODEL OUTPUT.corten`.

use std::error::Error;

use corten::{Extent, Model, Options, Port, Tensor};

/// Sizes of 0 and 1 get graphs of their own, so this is the least that stands for all others.
const OPEN_SIZE: usize = 2;

fn zeros(port: &Port) -> corten::Result<(&str, Tensor)> {
    let size = |extent: &Extent| if let Extent::Fixed(size) = extent { *size } else { OPEN_SIZE };
    let shape = Vec::from_iter(port.shape.iter().flatten().map(size));
    Ok((&port.name, Tensor::filled(port.dtype, &shape, |_| Ok(()))?))
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, source, output] = &Vec::from_iter(std::env::args_os())[..] else {
        return Err("usage: save MODEL OUTPUT.corten".into());
    };
    let model = Model::load(source, &Options::default())?;
    let inputs: Vec<_> = model.inputs().iter().map(zeros).collect::<Result<_, _>>()?;
    for (name, result) in model.run(inputs)?.iter() {
        println!("{name}: {} {:?}", result.dtype(), result.shape());
    }
    Ok(model.save(output)?)
}
