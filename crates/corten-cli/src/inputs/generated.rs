//! Makes up the inputs that no file gives.

use std::collections::HashMap;

use clap::Args;
use corten::{DType, Error, ErrorKind, Extent, Port, Result, Scalar, Tensor};
use corten_ir::{bail, ensure};

use super::Input;

#[derive(Args)]
pub(crate) struct SizeArgs {
    /// The value of a named open size, such as batch=8 [default: 1]
    #[arg(short, long = "dim", value_name = "NAME=N", value_parser = dim, help_heading = "Generated inputs")]
    dims: Vec<(String, usize)>,

    /// The whole shape of an input, such as image=1x3x224x224
    #[arg(long = "shape", value_name = "INPUT=SHAPE", value_parser = shape, help_heading = "Generated inputs")]
    shapes: Vec<(String, Vec<usize>)>,
}

fn dim(text: &str) -> Result<(String, usize), &'static str> {
    let parse = |(name, size): (&str, &str)| Some((name.to_owned(), size.trim().parse().ok()?));
    text.rsplit_once('=').and_then(parse).ok_or("expected a name and a size, such as batch=8")
}

fn shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let parse = |(name, sizes): (&str, &str)| Some((name.to_owned(), sizes_in(sizes)?));
    text.rsplit_once('=').and_then(parse).ok_or("expected an input and its shape, such as image=1x3x224x224")
}

/// Reads `1x3x8`, and `[1, 3, 8]` as reports and Python print it.
pub(super) fn sizes_in(text: &str) -> Option<Vec<usize>> {
    let sizes = text.trim_matches(['[', ']', '(', ')', ' ']).split_terminator(['x', 'X', '×', ',']);
    sizes.map(|size| size.trim().parse().ok()).collect()
}

impl SizeArgs {
    pub fn is_empty(&self) -> bool {
        self.dims.is_empty() && self.shapes.is_empty()
    }

    /// Adds an input for each port that has none. Named sizes follow `--dim`, or else the other inputs.
    pub fn complete(&self, ports: &[Port], mut inputs: Vec<Input>) -> Result<Vec<Input>> {
        let mut random = fastrand::Rng::with_seed(0);
        let port_of = |name: &str| ports.iter().find(|port| port.name == name);
        for (name, shape) in &self.shapes {
            let Some(port) = port_of(name) else {
                bail!(
                    Input,
                    "--shape: the model has no input {name:?}; it takes {:?}",
                    Vec::from_iter(ports.iter().map(|port| &port.name))
                );
            };
            inputs.push(Input::new(name, generate(port, shape, &mut random)?));
        }

        let mut sizes: HashMap<&str, usize> = HashMap::new();
        for input in &inputs {
            let declared = port_of(&input.name).into_iter().flat_map(|port| port.shape.iter().flatten());
            sizes.extend(declared.zip(&input.shape).filter_map(|(extent, &size)| Some((name_of(extent)?, size))));
        }
        let mut open: Vec<&str> =
            ports.iter().flat_map(|port| port.shape.iter().flatten()).filter_map(name_of).collect();
        open.sort_unstable();
        open.dedup();
        for (name, size) in &self.dims {
            ensure!(open.contains(&&**name), Input, "--dim: no input has a size called {name:?}; there are {open:?}");
            let other = sizes.insert(name, *size).unwrap_or(*size);
            ensure!(other == *size, Input, "--dim: {name:?} is given as both {other} and {size}");
        }

        for port in ports {
            if inputs.iter().all(|input| input.name != port.name) {
                let (shape, assumed) = resolve(port, &sizes)?;
                inputs.push(Input { assumed, ..Input::new(&port.name, generate(port, &shape, &mut random)?) });
            }
        }
        Ok(inputs)
    }

    /// Says what to try when a run on generated inputs fails.
    pub fn advise(error: Error, inputs: &[Input]) -> Error {
        let advice = match error.kind() {
            ErrorKind::Input | ErrorKind::Model if inputs.iter().any(|input| !input.assumed.is_empty()) => {
                "Open sizes were taken as 1: set them with --dim or --shape, or give the inputs as files."
            }
            ErrorKind::Input | ErrorKind::Model if inputs.iter().any(|input| input.file.is_none()) => {
                "Inputs were generated: if the model needs particular values, give them as files."
            }
            _ => return error,
        };
        Error::new(error.kind(), format!("{error}\n{advice}"))
    }
}

fn name_of(extent: &Extent) -> Option<&str> {
    if let Extent::Named(name) = extent { Some(name) } else { None }
}

/// A port's shape, and the open sizes that had to be taken as 1.
fn resolve(port: &Port, sizes: &HashMap<&str, usize>) -> Result<(Vec<usize>, Vec<String>)> {
    let Some(declared) = &port.shape else {
        bail!(Input, "input {:?} may have any shape: give one with --shape", port.name);
    };
    let mut assumed = Vec::new();
    let size = |(axis, extent): (usize, &Extent)| match extent {
        Extent::Fixed(size) => *size,
        Extent::Named(name) if sizes.contains_key(&**name) => sizes[&**name],
        _ => {
            assumed.push(name_of(extent).map_or_else(|| format!("axis {axis}"), str::to_owned));
            1
        }
    };
    Ok((declared.iter().enumerate().map(size).collect(), assumed))
}

/// Floats and bytes are random. Other integers are 1, which is valid as a token, a mask and a length alike.
fn generate(port: &Port, shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    let tensor = Tensor::from_fn(port.dtype, shape, |_| match port.dtype {
        DType::U8 | DType::I8 => Scalar::from(random.i64(..)),
        dtype if dtype.is_float() => Scalar::from(random.f64()),
        _ => Scalar::from(1i64),
    });
    tensor.map_err(|error| error.within(format_args!("input {:?} {shape:?}", port.name)))
}
