//! What a model's file holds, and how Corten would run it.

mod drawing;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use clap::Args;
use corten::{Error, ErrorKind, Extent, Model, Port, Result};
use corten_ir::Source;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub use self::drawing::Stage;
use crate::inputs::{Input, SizeArgs};
use crate::steps::{Arena, Step};
use crate::text::{clipped, counted, headed, quantity, section};

#[derive(Args, Clone, Default)]
pub struct InspectArgs {
    /// List the intermediate tensors, by the names that --tensor takes in `run` and `compare`
    #[arg(long)]
    pub tensors: bool,

    /// Which graph to draw
    #[arg(long, value_name = "WHICH", value_enum, default_value_t)]
    pub graph: Stage,
}

#[derive(Serialize)]
pub struct Inspection {
    pub format: &'static str,
    pub metadata: BTreeMap<String, String>,
    #[serde(serialize_with = "ports")]
    pub inputs: Vec<Port>,
    #[serde(serialize_with = "ports")]
    pub outputs: Vec<Port>,
    pub signatures: Vec<String>,
    pub is_stateful: bool,
    pub operators: BTreeMap<String, usize>,
    /// What keeps the model from running here.
    pub unsupported: Vec<String>,
    /// The inputs of the call that the rest is about, unless the model fixes their sizes.
    pub planned_for: Vec<Input>,
    /// Why there is no plan, when guessed inputs did not suit the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_planned: Option<String>,
    pub flops: Option<f64>,
    pub arenas: Vec<Arena>,
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tensors: Vec<Intermediate>,
    /// The drawing, for Graphviz.
    #[serde(skip)]
    pub dot: Option<String>,
}

#[derive(Serialize)]
pub struct Intermediate {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub source: String,
}

fn ports<S: Serializer>(ports: &[Port], serializer: S) -> Result<S::Ok, S::Error> {
    let extent = |extent: &Extent| match extent {
        Extent::Fixed(size) => json!(size),
        Extent::Named(name) => json!(name),
        Extent::Unknown => Value::Null,
    };
    serializer.collect_seq(ports.iter().map(|port| {
        let shape = port.shape.as_ref().map(|shape| Vec::from_iter(shape.iter().map(extent)));
        let mut fields = json!({ "name": port.name, "dtype": port.dtype.name(), "shape": shape });
        if let Some(own) = port.quantization {
            fields["quantization"] = json!({ "scale": own.scale.0, "zero_point": own.zero_point });
        }
        fields
    }))
}

/// Describes a model, and the plan for these inputs. Only what its sizes depend on is run.
///
/// It fails for inputs that do not suit the model, unless they were all guessed.
pub fn inspect(model: &Model, inputs: &[Input], args: &InspectArgs) -> Result<Inspection> {
    let mut report = Inspection::of_file(&**model.source());
    let explanation = match model.explain(inputs.iter().map(Input::named)) {
        Ok(explanation) => explanation,
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            report.unsupported.push(error.to_string());
            return Ok(report);
        }
        Err(error) if inputs.iter().all(|input| input.generated) && inputs.iter().any(Input::is_guessed) => {
            report.not_planned = Some(SizeArgs::advise(error, inputs).to_string());
            return Ok(report);
        }
        Err(error) => return Err(SizeArgs::advise(error, inputs)),
    };
    let is_fixed = |port: &Port| port.shape.as_ref().is_some_and(|it| it.iter().all(|it| it.as_fixed().is_some()));
    if !model.inputs().iter().all(is_fixed) {
        report.planned_for = inputs.to_vec();
    }
    report.steps = Step::all(model, &explanation.accounts);
    report.flops = Some(report.steps.iter().fold(0.0, |sum, step| sum + step.flops));
    report.arenas = Arena::all(&explanation.accounts);
    report.dot =
        Some(drawing::draw(&explanation.imported, &report.steps, [model.inputs(), model.outputs()], args.graph));
    for layer in explanation.layers.into_iter().filter(|_| args.tensors) {
        let corten::Layer { name, source, dtype, shape, .. } = layer;
        report.tensors.push(Intermediate { name, dtype: dtype.name(), shape, source });
    }
    Ok(report)
}

impl Inspection {
    /// Describes a model that could not be loaded, if the `refusal` was for something that Corten lacks.
    pub fn of_refused(path: impl AsRef<Path>, refusal: Error) -> Result<Self> {
        let source = (refusal.kind() == ErrorKind::Unsupported).then(|| Model::survey(path).ok()).flatten();
        let Some(mut report) = source.map(|source| Self::of_file(&*source)) else { return Err(refusal) };
        if report.unsupported.is_empty() {
            report.unsupported.push(refusal.to_string());
        }
        Ok(report)
    }

    /// All that can be said without a plan.
    pub fn of_file(source: &dyn Source) -> Self {
        let (planned_for, not_planned, flops, arenas, steps, tensors, dot) = Default::default();
        Self {
            format: source.format(),
            metadata: source.metadata().into_iter().collect(),
            inputs: source.inputs().to_vec(),
            outputs: source.outputs().to_vec(),
            signatures: source.signatures().into_iter().map(|(name, _)| name).collect(),
            is_stateful: !source.state().is_empty(),
            operators: source.operators().into_iter().collect(),
            unsupported: source.lacking(),
            planned_for,
            not_planned,
            flops,
            arenas,
            steps,
            tensors,
            dot,
        }
    }

    fn show_plan(&self, f: &mut fmt::Formatter, flops: f64) -> fmt::Result {
        Input::show(f, "Planned for", &self.planned_for)?;
        let weights = quantity(self.steps.iter().map(|step| step.weight_bytes).sum(), "B");
        writeln!(
            f,
            "Each call\n  {} in {}, reading {weights} of weights",
            quantity(flops, "FLOP"),
            counted(self.steps.len(), "step")
        )?;
        Arena::show(f, &self.arenas)?;
        let mut places: BTreeMap<(usize, &str, Option<&str>), usize> = BTreeMap::new();
        for step in &self.steps {
            *places.entry((step.rank, &step.backend, step.why.as_deref())).or_default() += 1;
        }
        let place = |(&(_, backend, why), &count): (&(usize, &str, Option<&str>), _)| {
            [backend.to_owned(), counted(count, "step"), why.unwrap_or("it is the first choice").to_owned()]
        };
        section(f, "Where the steps run, and why", places.iter().map(place))?;
        if !self.tensors.is_empty() {
            let row = |Intermediate { name, dtype, shape, source }: &Intermediate| {
                [source.split(' ').next().unwrap_or_default().to_owned(), format!("{dtype} {shape:?}"), name.clone()]
            };
            return headed(f, "Tensors", ["from", "type", "name"], self.tensors.iter().map(row));
        }
        let row = |(number, step): (usize, &Step)| {
            let ([kernel, sources], flops) = (step.cells(), format!("{:.2}", step.flops / 1e6));
            [number.to_string(), step.backend.clone(), flops, kernel, sources]
        };
        headed(f, "Steps", [">step", "backend", ">MFLOP", "kernel", "from"], self.steps.iter().enumerate().map(row))
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let port = |port: &Port| {
            let scale =
                port.quantization.map(|own| format!("scale {}, zero point {}", own.scale.0 as f32, own.zero_point));
            [port.name.clone(), port.to_string(), scale.unwrap_or_default()]
        };
        writeln!(f, "{} model{}", self.format, if self.is_stateful { " that keeps state between calls" } else { "" })?;
        // Some files keep a whole vocabulary in their metadata; JSON has it in full.
        section(f, "Metadata", self.metadata.iter().map(|(key, value)| [key.clone(), clipped(value, 100)]))?;
        section(f, "Signatures", self.signatures.iter().map(|name| [name.clone()]))?;
        section(f, "Inputs", self.inputs.iter().map(port))?;
        section(f, "Outputs", self.outputs.iter().map(port))?;

        let mut operators = Vec::from_iter(&self.operators);
        operators.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let title = format!("Operators ({})", self.operators.values().sum::<usize>());
        section(f, &title, operators.iter().map(|(name, count)| [name.to_string(), count.to_string()]))?;
        section(f, "Unsupported, so the model cannot run", self.unsupported.iter().map(|what| [what.clone()]))?;
        let reason = self.not_planned.iter().flat_map(|reason| reason.lines());
        section(f, "Steps are unknown", reason.map(|line| [line.to_owned()]))?;
        self.flops.map_or(Ok(()), |flops| self.show_plan(f, flops))
    }
}
