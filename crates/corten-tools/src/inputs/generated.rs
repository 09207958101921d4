//! Settles open sizes, and makes up the inputs that no file gives.

use std::collections::HashMap;
use std::str::FromStr;

use clap::Args;
use corten::{DType, Error, ErrorKind, Extent, Port, Result, Scalar, Tensor};
use corten_ir::{bail, ensure};

use super::Input;

#[derive(Args, Clone, Default)]
pub struct SizeArgs {
    /// An input's shape (image=1x3x224x224), a named size (batch=8), or the shape of every open input (8x128); may be
    /// repeated [default: open sizes follow the files, or are 1]
    #[arg(short = 'd', long = "shape", visible_alias = "dim", value_name = "[NAME=]SIZES", help_heading = "Inputs")]
    pub shapes: Vec<Shape>,

    /// The seed of generated inputs
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Inputs")]
    pub seed: u64,
}

/// Parsed from `image=1x3x224x224`, `batch=8` or `8x128`.
#[derive(Clone, Debug)]
pub struct Shape {
    /// Of an input, or of an open size.
    pub name: Option<String>,
    pub sizes: Vec<usize>,
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, sizes) = text.rsplit_once('=').map_or((None, text), |(name, sizes)| (Some(name.to_owned()), sizes));
        let sizes = sizes_in(sizes).ok_or("expected a setting such as image=1x3x224x224, batch=8 or 8x128")?;
        Ok(Self { name, sizes })
    }
}

impl Shape {
    /// The settings of `batch=1,sequence=8`, which was parsed as one with a long name. An input may have any name.
    fn each(&self, ports: &[Port]) -> Vec<Self> {
        let list = self.name.as_ref().filter(|&name| name.contains('=') && ports.iter().all(|port| port.name != *name));
        let split =
            list.and_then(|list| list.rsplit_once(',')).and_then(|(rest, last)| Some((rest.parse().ok()?, last)));
        let Some((earlier, name)) = split else { return vec![self.clone()] };
        [Self::each(&earlier, ports), vec![Self { name: Some(name.trim().to_owned()), sizes: self.sizes.clone() }]]
            .concat()
    }
}

/// Reads `1x3x8`, and `[1, 3, 8]` as reports and Python print it.
pub(super) fn sizes_in(text: &str) -> Option<Vec<usize>> {
    let sizes = text.trim_matches(['[', ']', '(', ')', ' ']).split_terminator(['x', 'X', '×', ',']);
    sizes.map(|size| size.trim().parse().ok()).collect()
}

impl SizeArgs {
    /// The ports with the sizes that were asked for made fixed.
    pub fn narrow(&self, declared: &[Port]) -> Result<Vec<Port>> {
        let is_open =
            |port: &Port| port.shape.as_ref().is_none_or(|shape| shape.iter().any(|it| it.as_fixed().is_none()));
        let mut open = Vec::from_iter(declared.iter().flat_map(|port| port.shape.iter().flatten()).filter_map(name_of));
        open.sort_unstable();
        open.dedup();
        let settings = Vec::from_iter(self.shapes.iter().flat_map(|shape| shape.each(declared)));
        let (mut ports, mut named) = (declared.to_vec(), HashMap::new());
        for Shape { name, sizes } in &settings {
            let is_meant = |port: &Port| match name {
                Some(name) => port.name == *name,
                None => is_open(port) || !declared.iter().any(is_open),
            };
            for (port, own) in ports.iter_mut().zip(declared).filter(|(_, own)| is_meant(own)) {
                let allows = |(extent, &size): (&Extent, &usize)| extent.as_fixed().is_none_or(|fixed| fixed == size);
                let fits =
                    own.shape.as_ref().is_none_or(|it| it.len() == sizes.len() && it.iter().zip(sizes).all(allows));
                ensure!(fits, Input, "--shape: input {:?} is {own}, so it cannot be {sizes:?}", own.name);
                port.shape = Some(sizes.iter().copied().map(Extent::Fixed).collect());
                named.extend(named_sizes(own, sizes));
            }
            match (name, &sizes[..]) {
                _ if declared.iter().any(is_meant) => {}
                (Some(name), &[size]) if open.contains(&&**name) => {
                    let other = named.insert(name, size).unwrap_or(size);
                    ensure!(other == size, Input, "--shape: {name:?} is given as both {other} and {size}");
                }
                (Some(name), _) if open.contains(&&**name) => {
                    bail!(Input, "--shape: {name:?} is one size, not {sizes:?}")
                }
                _ => {
                    let (name, inputs) = (name.as_deref().unwrap_or_default(), declared.iter().map(|port| &port.name));
                    let inputs = Vec::from_iter(inputs);
                    bail!(
                        Input,
                        "--shape: nothing is called {name:?}; the inputs are {inputs:?}, the open sizes {open:?}"
                    )
                }
            }
        }
        for extent in ports.iter_mut().flat_map(|port| port.shape.iter_mut().flatten()) {
            if let Some(&size) = name_of(extent).and_then(|name| named.get(name)) {
                *extent = Extent::Fixed(size);
            }
        }
        Ok(ports)
    }

    /// Adds an input for each port that has none. Named sizes that were not asked for follow the given inputs.
    pub fn complete(&self, ports: &[Port], mut inputs: Vec<Input>) -> Result<Vec<Input>> {
        let (ports, mut random) = (self.narrow(ports)?, fastrand::Rng::with_seed(self.seed));
        let given = |port: &Port, inputs: &[Input]| inputs.iter().position(|input| input.name == port.name);
        let mut sizes: HashMap<&str, usize> = HashMap::new();
        for port in &ports {
            sizes.extend(given(port, &inputs).into_iter().flat_map(|at| named_sizes(port, &inputs[at].shape)));
        }
        for port in &ports {
            if given(port, &inputs).is_none() && !port.is_optional {
                let (shape, assumed) = resolve(port, &sizes)?;
                let tensor = generate(port, &shape, &mut random)?;
                inputs.push(Input { generated: true, assumed, ..Input::new(&port.name, tensor) });
            }
        }
        Ok(inputs)
    }

    /// Says what to try when a run on generated inputs fails.
    pub fn advise(error: Error, inputs: &[Input]) -> Error {
        let advice = match error.kind() {
            ErrorKind::Input | ErrorKind::Model if inputs.iter().any(|input| !input.assumed.is_empty()) => {
                "Open sizes were taken as 1: set them with --shape, or give the inputs as files."
            }
            ErrorKind::Input | ErrorKind::Model if inputs.iter().any(|input| input.generated) => {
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

/// What a tensor of this shape makes of the port's named sizes.
fn named_sizes<'a>(port: &'a Port, shape: &[usize]) -> Vec<(&'a str, usize)> {
    port.shape.iter().flatten().zip(shape).filter_map(|(extent, &size)| Some((name_of(extent)?, size))).collect()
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
