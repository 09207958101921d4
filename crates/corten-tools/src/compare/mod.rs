//! Checks a model's results against another backend's or against saved ones, and finds where they part.

mod difference;
mod expected;
mod search;

use std::fmt;
use std::path::Path;

use clap::Args;
use corten::{DType, Layer, Model, Options, Outputs, Precision, Result, Tensor};
use corten_ir::{Graph, Op, Term, ensure};
use serde::Serialize;

pub use self::difference::Difference;
pub use self::expected::Expected;
use self::search::Search;
use crate::inputs::{Input, SizeArgs};
use crate::text::{clipped, counted, headed, printable};

#[derive(Args, Clone, Default)]
pub struct CompareArgs {
    /// The largest difference allowed, as a share of the tensor's largest value [default: 1e-3, or more for 16-bit
    /// floats and quantised models]
    #[arg(long, value_name = "SHARE", value_parser = allowance, help_heading = "Comparison")]
    pub tolerance: Option<f64>,

    /// Allow differences up to this size in any case
    #[arg(long, value_name = "SIZE", default_value_t = 0.0, value_parser = allowance, help_heading = "Comparison")]
    pub atol: f64,

    /// Check this intermediate tensor too; may be repeated (`corten inspect --tensors` lists them)
    #[arg(long = "tensor", value_name = "NAME", help_heading = "Comparison")]
    pub tensors: Vec<String>,

    /// Check and list every layer, even if the outputs agree
    #[arg(long, help_heading = "Comparison")]
    pub layers: bool,
}

fn allowance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0).ok_or("expected a number such as 1e-3")
}

/// What is taken to be right.
pub enum Against {
    /// The same model, run with these options.
    Backend(Options),
    Saved(Expected),
}

impl Against {
    /// A file, or else backends with commas between them, which take the place of those in `options`.
    pub fn named(name: &Path, options: Options) -> Result<Self> {
        let text = name.to_string_lossy();
        let is_plugin = |part: &str| [".so", ".dylib", ".dll"].iter().any(|suffix| part.ends_with(suffix));
        // A backend wins over a file that happens to have its name.
        let is_backend = text.split(',').any(is_plugin) || corten::backends().contains(&text.to_string());
        if !is_backend && (text.contains(['.', '/', '\\']) || name.exists()) {
            return Expected::read(name).map(Self::Saved);
        }
        Ok(Self::Backend(options.with_backends(text.split(','))))
    }
}

#[derive(Serialize)]
pub struct Comparison {
    pub subject: String,
    pub against: String,
    pub inputs: Vec<Input>,
    pub tolerance: f64,
    /// What the tolerance was chosen for, unless it was given.
    pub tolerance_for: Option<&'static str>,
    pub passed: bool,
    /// The outputs, and the tensors that were asked for.
    pub tensors: Vec<Checked>,
    /// Every layer, if that was asked for.
    pub layers: Vec<Checked>,
    pub first_divergence: Option<Checked>,
    /// That layer is wrong only when it is fused with those before it, so the fault may lie in any of them.
    pub only_when_fused: bool,
    #[serde(skip)]
    is_against_file: bool,
}

#[derive(Clone, Serialize)]
pub struct Checked {
    pub name: String,
    /// The operator that computes it.
    pub source: Option<String>,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    #[serde(flatten)]
    pub difference: Difference,
    pub passed: bool,
}

/// Judges tensors.
struct Judge {
    tolerance: f64,
    atol: f64,
    layers: Vec<Layer>,
}

impl Judge {
    fn check(&self, name: &str, actual: &Tensor, expected: Option<&Tensor>) -> Checked {
        let missing = || Difference::infinite("the other side has no such tensor".to_owned());
        let difference = expected.map_or_else(missing, |expected| Difference::of(actual, expected));
        // Indices and flags are right or wrong. Narrower integers stand for real numbers.
        let is_exact = matches!(actual.dtype(), DType::Bool | DType::I64 | DType::U64)
            || (matches!(actual.dtype(), DType::I32 | DType::U32) && self.tolerance < QUANTISED.0);
        Checked {
            name: name.to_owned(),
            source: self.layers.iter().find(|layer| layer.name == name).map(|layer| layer.source.clone()),
            dtype: actual.dtype().name(),
            shape: actual.shape().to_vec(),
            passed: difference.absolute <= self.atol || (!is_exact && difference.relative <= self.tolerance),
            difference,
        }
    }

    fn check_all(&self, actual: &Outputs, expected: &Outputs) -> Vec<Checked> {
        let mut checked = Vec::from_iter(actual.iter().map(|(name, own)| self.check(name, own, expected.get(name))));
        for (name, tensor) in expected.iter().filter(|(name, _)| actual.get(name).is_none()) {
            checked.push(self.check(name, tensor, None));
        }
        checked
    }
}

/// A value may round to the neighbouring step, and later layers spread that.
const QUANTISED: (f64, &str) = (0.1, "a quantised model");

/// The tolerance for the coarsest numbers in play, and what those are.
fn usual_tolerance(model: &Model, graph: &Graph, precisions: &[Precision]) -> (f64, &'static str) {
    let computed = || graph.values().filter(|&value| !graph[value].is_constant).map(|value| &graph[value]);
    let rounds = computed().any(|node| {
        let Op::Map(expr) = &node.op else { return false };
        let narrows = |from: DType, to: DType| from.is_float() && to != DType::Bool && to.size() <= 2 && !to.is_half();
        expr.terms().iter().any(|&(term, to)| matches!(term, Term::Cast(from) if narrows(expr.dtype(from), to)))
    });
    let has = |precision, dtype| precisions.contains(&precision) || computed().any(|node| node.ty.dtype == dtype);
    match () {
        _ if rounds || model.outputs().iter().any(|port| port.quantization.is_some()) => QUANTISED,
        _ if has(Precision::BF16, DType::BF16) => (0.1, "bfloat16"),
        _ if has(Precision::F16, DType::F16) => (0.02, "float16"),
        _ => (1e-3, "float32"),
    }
}

/// Runs both sides from the state that they have after loading; `model` itself is left as it is. `progress` is told of
/// each stage, and may stop the work by failing.
pub fn compare(
    model: &Model,
    against: &Against,
    inputs: &[Input],
    args: &CompareArgs,
    progress: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<Comparison> {
    let inputs = &match against {
        Against::Saved(expected) => expected.with_own_inputs(model, inputs)?,
        Against::Backend(_) => inputs.to_vec(),
    };
    let (named, advise) = (|| inputs.iter().map(Input::named), |error| SizeArgs::advise(error, inputs));
    let subject = model.backends()[0].name();
    progress(&format!("running on {subject}"))?;
    let (outputs, graph) = (model.fork().run(named()).map_err(advise)?, model.fork().graph(named())?);
    let other = if let Against::Backend(options) = against { Some(model.fork_with(options)?) } else { None };
    let backends = model.backends().iter().chain(other.iter().flat_map(Model::backends));
    let usual = usual_tolerance(model, &graph, &Vec::from_iter(backends.map(|backend| backend.precision())));
    let judge = Judge { tolerance: args.tolerance.unwrap_or(usual.0), atol: args.atol, layers: Layer::all(&graph) };
    let mut report = Comparison {
        subject: subject.to_owned(),
        against: String::new(),
        inputs: inputs.clone(),
        tolerance: judge.tolerance,
        tolerance_for: args.tolerance.is_none().then_some(usual.1),
        passed: false,
        tensors: Vec::new(),
        layers: Vec::new(),
        first_divergence: None,
        only_when_fused: false,
        is_against_file: other.is_none(),
    };
    let fails = |checked: &&Checked| !checked.passed;
    match (against, &other) {
        (Against::Backend(options), Some(other)) => {
            report.against = describe(options);
            let asked = |model: &Model| model.fork().run_to(&args.tensors, named());
            let own = (!args.tensors.is_empty()).then(|| asked(model)).transpose()?;
            progress(&format!("running on {}", report.against))?;
            report.tensors = judge.check_all(&outputs, &other.fork().run(named())?);
            if let Some(own) = own {
                report.tensors.extend(judge.check_all(&own, &asked(other)?));
            }
            let diverges = report.tensors.iter().any(|checked| !checked.passed);
            let mut search = Search::new([model, other], inputs, &judge, progress);
            let layers = if diverges || args.layers { search.scan(args.layers)? } else { Vec::new() };
            report.first_divergence = layers.iter().find(fails).cloned();
            if diverges && report.first_divergence.is_none() {
                report.first_divergence = search.bisect(&graph)?;
                report.only_when_fused = report.first_divergence.is_some();
            }
            report.layers = if args.layers { layers } else { Vec::new() };
        }
        (Against::Saved(expected), _) => {
            let is_plain = args.tensors.is_empty() && !args.layers;
            ensure!(
                is_plain,
                Input,
                "--tensor and --layers need a backend; every tensor in the file is checked anyway"
            );
            report.against.clone_from(&expected.title);
            report.tensors = expected.check(model, inputs, &outputs, &judge)?;
            let place = |checked: &&Checked| judge.layers.iter().position(|layer| layer.name == checked.name);
            let first = report.tensors.iter().filter(fails).min_by_key(|checked| place(checked).unwrap_or(usize::MAX));
            report.first_divergence = first.cloned();
        }
        (Against::Backend(_), None) => unreachable!("it was opened above"),
    }
    report.passed = report.tensors.iter().chain(&report.layers).all(|checked| checked.passed);
    Ok(report)
}

/// Such as `cuda,cpu in f16`.
pub fn describe(options: &Options) -> String {
    match options.precision {
        Precision::Exact => options.backends.join(","),
        precision => format!("{} in {precision}", options.backends.join(",")),
    }
}

impl Checked {
    fn row(&self) -> [String; 7] {
        let Difference { absolute, relative, cosine, .. } = self.difference;
        let [absolute, relative] =
            [absolute, relative].map(|it| if it == 0.0 { "0".into() } else { format!("{it:.1e}") });
        let (verdict, cosine) = (if self.passed { "ok" } else { "DIFFERS" }, cosine.map(|it| format!("{it:.6}")));
        let operator = self.source.as_ref().and_then(|source| source.split(' ').next()).unwrap_or_default();
        let ty = format!("{} {:?}", self.dtype, self.shape);
        [verdict.into(), relative, absolute, cosine.unwrap_or("-".into()), operator.into(), ty, self.name.clone()]
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { subject, against, tolerance, .. } = self;
        let reason = self.tolerance_for.map_or_else(String::new, |what| format!(", the default for {what}"));
        let title = printable(&format!("{subject} against {against}"));
        writeln!(f, "{title}; tolerance {tolerance:e} of each tensor's largest value{reason}")?;
        Input::show(f, "Inputs", &self.inputs)?;
        let heads = ["", ">relative", ">absolute", ">cosine", "from", "type", "tensor"];
        headed(f, "Layers", heads, self.layers.iter().map(Checked::row))?;
        headed(f, "Results", heads, self.tensors.iter().map(Checked::row))?;
        if let Some(Checked { name, source, difference, .. }) = &self.first_divergence {
            let layer = printable(&clipped(source.as_ref().unwrap_or(name), 200));
            match self.is_against_file {
                true => writeln!(f, "Of the tensors in the file, the first that diverges comes from {layer}")?,
                false => writeln!(f, "The first layer that diverges is {layer}")?,
            }
            let worst = difference.worst.as_deref().unwrap_or_default();
            writeln!(f, "  tensor {:?} is off by {:.1e}: {worst}", clipped(name, 200), difference.relative)?;
            if self.only_when_fused {
                writeln!(
                    f,
                    "  It is right on its own, so the fault is in a step that fuses it with the layers before it."
                )?;
            } else if self.is_against_file {
                writeln!(f, "  Compare against the reference too: if that agrees, look at the inputs and the export.")?;
            }
            if self.tolerance_for == Some(QUANTISED.1) {
                writeln!(
                    f,
                    "  Sound quantised kernels differ by a step, which layers can magnify and which reorders detections."
                )?;
                writeln!(f, "  --layers shows whether the difference grows from such steps or jumps.")?;
            }
        }
        let (count, failed) =
            (self.tensors.len() + self.layers.len(), |all: &[Checked]| all.iter().filter(|it| !it.passed).count());
        match failed(&self.tensors) + failed(&self.layers) {
            0 => writeln!(f, "PASSED: {} within the tolerance", counted(count, "tensor")),
            failures => writeln!(f, "FAILED: {failures} of {} past the tolerance", counted(count, "tensor")),
        }
    }
}
