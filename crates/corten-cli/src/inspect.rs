//! `corten inspect`

use std::collections::BTreeMap;
use std::fmt;

use clap::Args;
use corten::{Extent, Port, Result};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::inputs::{FileArgs, Input, SizeArgs};
use crate::open::ModelArgs;
use crate::text::{printable, section};

/// Show a model's inputs, outputs and operators, and the steps that run them
#[derive(Args)]
#[command(after_help = "A model with open sizes is run once to find its steps, on the files or on generated inputs.")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    sizes: SizeArgs,

    /// Leave out the steps, and so never run the model
    #[arg(long)]
    no_steps: bool,
}

#[derive(Serialize)]
pub(crate) struct Report {
    format: &'static str,
    metadata: BTreeMap<String, String>,
    #[serde(serialize_with = "ports")]
    inputs: Vec<Port>,
    #[serde(serialize_with = "ports")]
    outputs: Vec<Port>,
    operators: BTreeMap<String, usize>,
    /// The inputs of the run that made the plan, if it took one.
    planned_for: Vec<Input>,
    steps: Vec<Step>,
    /// Why there are no steps, when guessed inputs did not suit the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    not_planned: Option<String>,
}

#[derive(Serialize)]
struct Step {
    backend: String,
    description: String,
}

fn ports<S: Serializer>(ports: &[Port], serializer: S) -> Result<S::Ok, S::Error> {
    let extent = |extent: &Extent| match extent {
        Extent::Fixed(size) => json!(size),
        Extent::Named(name) => json!(name),
        Extent::Unknown => Value::Null,
    };
    serializer.collect_seq(ports.iter().map(|port| {
        let shape = port.shape.as_ref().map(|shape| Vec::from_iter(shape.iter().map(extent)));
        json!({ "name": port.name, "dtype": port.dtype.name(), "shape": shape })
    }))
}

impl Command {
    pub fn execute(&self) -> Result<Report> {
        let model = self.model.load()?;
        let (mut planned_for, mut not_planned) = (Vec::new(), None);
        let guessed = self.files.is_empty() && self.sizes.is_empty();
        if !self.no_steps && (!guessed || model.steps().is_empty()) {
            let inputs = self.files.read(model.inputs()).and_then(|given| self.sizes.complete(model.inputs(), given));
            let run = inputs.and_then(|inputs| match model.run(inputs.iter().map(Input::named)) {
                Ok(_) => Ok(inputs),
                Err(error) => Err(SizeArgs::advise(error, &inputs)),
            });
            match run {
                Ok(inputs) => planned_for = inputs,
                Err(error) if guessed => not_planned = Some(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        let steps = if self.no_steps || not_planned.is_some() { Vec::new() } else { model.steps() };
        Ok(Report {
            format: model.format(),
            metadata: model.metadata().into_iter().collect(),
            inputs: model.inputs().to_vec(),
            outputs: model.outputs().to_vec(),
            operators: model.operators().into_iter().collect(),
            planned_for,
            steps: steps
                .into_iter()
                .map(|step| Step { backend: step.backend, description: step.description })
                .collect(),
            not_planned,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Some files keep a whole vocabulary in their metadata; `--json` has it in full.
        let clipped = |text: &str| match text.char_indices().nth(100) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text.to_owned(),
        };
        let port = |port: &Port| [port.name.clone(), port.to_string()];
        writeln!(f, "{} model", self.format)?;
        section(f, "Metadata", self.metadata.iter().map(|(key, value)| [key.clone(), clipped(value)]))?;
        section(f, "Inputs", self.inputs.iter().map(port))?;
        section(f, "Outputs", self.outputs.iter().map(port))?;

        let mut operators = Vec::from_iter(&self.operators);
        operators.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let title = format!("Operators ({})", self.operators.values().sum::<usize>());
        section(f, &title, operators.iter().map(|(name, count)| [name.to_string(), count.to_string()]))?;

        section(f, "Planned for", self.planned_for.iter().map(Input::row))?;
        let step = |(index, step): (usize, &Step)| [index.to_string(), step.backend.clone(), step.description.clone()];
        section(f, &format!("Steps ({})", self.steps.len()), self.steps.iter().enumerate().map(step))?;
        let reason = Vec::from_iter(self.not_planned.iter().flat_map(|reason| reason.lines()));
        section(f, "Steps are unknown", reason.into_iter().map(|line| [printable(line)]))
    }
}
