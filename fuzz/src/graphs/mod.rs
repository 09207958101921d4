//! Reads bytes as the choices that build a graph, and holds the `cpu` backend to the reference on it.

mod builder;
mod layers;
mod movement;

use corten::{DType, Extent, Model, Options, Port, Result, Scalar, Tensor};
use corten_ir::{Graph, Source, Value};

use self::builder::{Builder, Choices, noise};

/// Of a result whose [`gain`](builder::Known::gain) is one.
const TOLERANCE: f64 = 3e-5;
const SIZES: [usize; 12] = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33];

/// The open sizes of one call.
type Sizes = [usize; 3];

/// Its last output holds the gain of each of the others.
#[derive(Clone)]
struct Recipe {
    steps: Vec<u8>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Recipe {
    /// An image, a sequence and a quantised image. Which of their sizes are open is a choice.
    fn new(choices: &mut Choices) -> Self {
        let [batch, height, width] = ["0", "1", "2"].map(|name| match choices.flip() {
            true => Extent::Named(name.to_owned()),
            false => Extent::Fixed(choices.pick(&SIZES[..if name == "0" { 3 } else { 12 }])),
        });
        let channels = Extent::Fixed(choices.pick(&[1, 3, 4, 8, 16, 20, 32, 48]));
        let image = vec![batch.clone(), height.clone(), width, channels.clone()];
        let inputs = vec![
            Port::new("image", DType::F32, Some(image.clone())),
            Port::new("sequence", DType::F32, Some(vec![batch, height, channels])),
            Port::new("codes", choices.pick(&[DType::U8, DType::I8]), Some(image)),
        ];
        let outputs = ["a", "b", "c", "gains"].map(|name| Port::new(name, DType::F32, None)).into();
        Self { steps: choices.0.to_vec(), inputs, outputs }
    }

    fn feed(&self, sizes: Sizes) -> Result<Vec<(&str, Tensor)>> {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => *size,
            open => sizes[open.to_string().parse::<usize>().expect("open sizes are named by their numbers")],
        };
        let tensor = |(seed, port): (usize, &Port)| {
            let element = |index| Scalar::from(noise(seed, index) * if port.dtype.is_float() { 1.0 } else { 128.0 });
            Tensor::from_fn(port.dtype, &Vec::from_iter(port.shape.iter().flatten().map(size)), element)
        };
        self.inputs.iter().enumerate().map(|input| Ok((input.1.name.as_str(), tensor(input)?))).collect()
    }
}

impl Source for Recipe {
    fn format(&self) -> &'static str {
        "recipe"
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        Vec::new()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let results = Builder::new(graph, Choices(&self.steps), inputs)?.build();
        let gains = graph.constant(Tensor::new(&[3], results.map(|known| known.gain).into())?);
        Ok(results.iter().map(|known| known.value).chain([gains]).collect())
    }
}

/// Panics if one loaded model, on two calls, differs from a reference that is lowered afresh for each.
pub fn check(bytes: &[u8]) -> Result<()> {
    let choices = &mut Choices(bytes);
    let backend = format!("cpu:{}", choices.pick(&corten::instruction_sets()));
    let options = Options::default().with_backends([&backend]).with_threads(choices.pick(&[1, 1, 1, 2]));
    let calls = [(); 2].map(|()| [choices.pick(&[2, 3, 1, 0]), choices.pick(&SIZES), choices.pick(&SIZES)]);
    let recipe = Recipe::new(choices);
    let load = |options: &Options| Model::from_source(Box::new(recipe.clone()), options);
    let model = load(&options);
    for sizes in calls {
        let want = load(&Options::default().with_backends(["reference"]))?.run(recipe.feed(sizes)?)?;
        let model = model.as_ref().expect("the reference loaded it");
        let got = model.run(recipe.feed(sizes)?).expect("the reference ran it");
        for (number, gain) in want["gains"].to_floats().into_iter().enumerate() {
            let context = || format!("output {number} on {backend} for sizes {sizes:?}: {:#?}", model.steps());
            let (got, want) = (&got[number], &want[number]);
            assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "{}", context());
            for (index, (got, want)) in got.to_floats().into_iter().zip(want.to_floats()).enumerate() {
                let agrees = (got - want).abs() <= TOLERANCE * gain;
                assert!(agrees, "element {index} is {got}, not {want}, with gain {gain}, in {}", context());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeded_graphs_agree_with_the_reference() {
        for seed in 0..150 {
            check(&Vec::from_iter((0..100).map(|index| (noise(seed, index) * 128.0) as i8 as u8))).unwrap();
        }
    }
}
