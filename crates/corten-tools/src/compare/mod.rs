//! Checks a model's results against another backend's or against saved ones, and finds where they part.

mod difference;
mod expected;
mod judge;
mod report;
mod rounding;
mod search;

use std::path::Path;

use clap::Args;
use corten::{Layer, Model, Options, Precision, Result};
use corten_ir::ensure;

pub use self::difference::Difference;
pub use self::expected::Expected;
pub use self::judge::Checked;
use self::judge::{Judge, QUANTISED, usual_tolerance};
pub use self::report::Comparison;
use self::search::Search;
use crate::inputs::{Input, SizeArgs};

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
    let judge = Judge::new(args.tolerance.unwrap_or(usual.0), args.atol, Layer::all(&graph));
    let mut report = Comparison {
        subject: subject.to_owned(),
        inputs: inputs.clone(),
        tolerance: judge.tolerance,
        tolerance_for: args.tolerance.is_none().then_some(usual.1),
        is_against_file: other.is_none(),
        ..Comparison::default()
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
            let mut search = Search::new([model, other], inputs, &judge, progress);
            if args.layers {
                report.layers = search.scan(true)?;
            }
            if report.decisive().any(|checked| !checked.passed) && report.tolerance_for == Some(QUANTISED.1) {
                (search.progress)("checking each layer on equal inputs")?;
                report.on_equal_inputs = rounding::check([model, other], &graph, inputs, &outputs, &judge)?;
            }
            if !report.on_equal_inputs.is_empty() {
                report.first_divergence = report.on_equal_inputs.iter().find(fails).cloned();
            } else if report.decisive().any(|checked| !checked.passed) {
                let layers = if args.layers { &report.layers } else { &search.scan(false)? };
                report.first_divergence = layers.iter().find(fails).cloned();
                if report.first_divergence.is_none() {
                    report.first_divergence = search.bisect(&graph)?;
                    report.only_when_fused = report.first_divergence.is_some();
                }
            }
        }
        (Against::Saved(expected), _) => {
            let reason = "every tensor in the file is checked anyway";
            ensure!(args.tensors.is_empty() && !args.layers, Input, "--tensor and --layers need a backend; {reason}");
            report.against.clone_from(&expected.title);
            report.tensors = expected.check(model, inputs, &outputs, &judge)?;
            let place = |checked: &&Checked| judge.place(&checked.name).unwrap_or(usize::MAX);
            report.first_divergence = report.tensors.iter().filter(fails).min_by_key(place).cloned();
        }
        (Against::Backend(_), None) => unreachable!("it was opened above"),
    }
    let passed = report.decisive().all(|checked| checked.passed);
    Ok(Comparison { passed, ..report })
}

/// Such as `cuda,cpu in f16`.
pub fn describe(options: &Options) -> String {
    match options.precision {
        Precision::Exact => options.backends.join(","),
        precision => format!("{} in {precision}", options.backends.join(",")),
    }
}
