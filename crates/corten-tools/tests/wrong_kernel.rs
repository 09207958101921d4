//! Plants a wrong kernel in front of the CPU's, and has `compare` find it.

use std::sync::Arc;

use corten::{DType, Extent, Model, Options, Port, Result, Tensor};
use corten_compile::{Backend, Program, Reference};
use corten_ir::{Graph, Math, Op, Source, Value};
use corten_tools::compare::{Against, CompareArgs, Comparison, compare};
use corten_tools::inputs::SizeArgs;
use corten_tools::inspect::inspect;
use corten_tools::profile::profile;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/shapes/model.onnx");

/// Takes the nodes that it is told to, and puts their results through a function.
struct Wrong<F>(F, fn(f64) -> f64);

struct Spoiling(Box<dyn Program>, fn(f64) -> f64);

impl<F: Fn(&Graph, Value) -> bool + Send + Sync> Backend for Wrong<F> {
    fn name(&self) -> &str {
        "wrong"
    }

    fn supports(&self, graph: &Graph, value: Value) -> bool {
        (self.0)(graph, value)
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(Spoiling(Reference::default().compile(graph)?, self.1)))
    }
}

impl Program for Spoiling {
    fn run(&self, symbols: &[i64], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let spoil = |it: &Tensor| Tensor::from_fn(it.dtype(), it.shape(), |at| self.1(it.get(at).float()).into());
        self.0.run(symbols, inputs)?.iter().map(spoil).collect()
    }

    fn steps(&self) -> Vec<String> {
        self.0.steps()
    }
}

fn planted(takes: impl Fn(&Graph, Value) -> bool + Send + Sync + 'static) -> Model {
    let model = Model::load(MODEL, &Options::default()).unwrap();
    let wrong: Arc<dyn Backend> = Arc::new(Wrong(takes, |x| 1.5 * x));
    model.fork_to([wrong].into_iter().chain(model.backends().iter().cloned()).collect())
}

fn compared(model: &Model) -> Comparison {
    let inputs = SizeArgs::default().complete(model.inputs(), Vec::new()).unwrap();
    let reference = Against::Backend(Options::default().with_backends(["reference"]));
    compare(model, &reference, &inputs, &CompareArgs::default(), &mut |_| Ok(())).unwrap()
}

/// The file's operators of one kind, in order.
fn operators(kind: &str) -> Vec<String> {
    let model = Model::load(MODEL, &Options::default()).unwrap();
    let layers = model.layers([("image", Tensor::new(&[1, 3, 48, 48], vec![0f32; 3 * 48 * 48]).unwrap())]).unwrap();
    layers.into_iter().map(|layer| layer.source).filter(|source| source.starts_with(kind)).collect()
}

fn comes_from(graph: &Graph, value: Value, source: &str) -> bool {
    graph[value].origin.as_deref() == Some(source)
}

#[test]
fn right_kernels_pass() {
    let report = compared(&Model::load(MODEL, &Options::default()).unwrap());
    assert!(report.passed && report.first_divergence.is_none(), "{report}");
}

#[test]
fn each_wrong_convolution_is_named() {
    let convolutions = operators("Conv ");
    assert!(convolutions.len() > 2);
    for source in convolutions {
        let own = source.clone();
        let takes =
            move |graph: &Graph, value| comes_from(graph, value, &own) && matches!(graph[value].op, Op::Conv { .. });
        let report = compared(&planted(takes));
        assert!(!report.passed && !report.only_when_fused);
        assert!(report.to_string().contains(&format!("The first layer that diverges is {source}\n")), "{report}");
    }
}

#[test]
fn a_kernel_that_is_wrong_only_when_fused_is_named() {
    for source in operators("Relu ") {
        // With every layer a result, the bias is added by a map of its own.
        let own = source.clone();
        let is_fused = move |graph: &Graph, value| {
            comes_from(graph, value, &own)
                && matches!(&graph[value].op, Op::Map(expr) if expr.summary().contains("add"))
        };
        let report = compared(&planted(is_fused));
        assert!(!report.passed && report.only_when_fused, "{report}");
        assert_eq!(report.first_divergence.unwrap().source, Some(source));
    }
}

#[test]
fn a_backend_that_accounts_for_nothing_is_profiled_as_a_whole() {
    let model = planted(|graph, value| matches!(graph[value].op, Op::MatMul));
    let inputs = SizeArgs::default().complete(model.inputs(), Vec::new()).unwrap();
    let steps = profile(&model, &inputs, Some(2)).unwrap().steps;
    let own = Vec::from_iter(steps.iter().filter(|timed| timed.step.backend == "wrong"));
    assert_eq!(own.len(), operators("Gemm ").len());
    assert!(own.iter().all(|it| it.ms > 0.0 && it.step.flops > 0.0 && it.step.sources[0].starts_with("Gemm ")));
    let text = inspect(&model, &inputs, &Default::default()).unwrap().to_string();
    assert!(text.contains("wrong declined this conv of float32"), "{text}");
}

/// Two layers that give bytes, and an output that any step in the last one changes.
struct Brittle([Port; 2]);

impl Source for Brittle {
    fn format(&self) -> &'static str {
        "test"
    }

    fn inputs(&self) -> &[Port] {
        &self.0[..1]
    }

    fn outputs(&self) -> &[Port] {
        &self.0[1..]
    }

    fn metadata(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        Vec::new()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut x = inputs[0];
        for name in ["first", "second"] {
            graph.origin = Some(name.into());
            let reals = graph.compute(x.to(DType::F32) * 0.01)?;
            let shares = graph.softmax(reals, 1)?;
            x = graph.compute((shares * 250.0).to(DType::U8))?;
            graph.name(name, x);
        }
        Ok(vec![graph.compute(x.to(DType::I64))?])
    }
}

#[test]
fn a_quantised_layer_may_be_a_step_off_but_not_throughout() {
    let compared_with = |spoil: fn(f64) -> f64| {
        let shape = Some(vec![Extent::Fixed(100), Extent::Fixed(4)]);
        let source = Brittle([Port::new("x", DType::U8, shape), Port::new("y", DType::I64, None)]);
        let takes = |graph: &Graph, at| comes_from(graph, at, "second") && matches!(graph[at].op, Op::Softmax);
        let backends: [Arc<dyn Backend>; 2] = [Arc::new(Wrong(takes, spoil)), Arc::new(Reference::default())];
        compared(&Model::on_backends(Arc::new(source), backends.into()))
    };
    let (sound, wrong) = (compared_with(|x| 1.003 * x), compared_with(|x| 1.04 * x));
    assert!(sound.passed && !sound.tensors[0].passed && sound.first_divergence.is_none(), "{sound}");
    assert!(!wrong.passed && wrong.to_string().ends_with("FAILED: 1 of 3 layers wrong on equal inputs\n"), "{wrong}");
    assert_eq!(wrong.first_divergence.unwrap().name, "second");

    let biased = compared_with(|x| x + 0.9 / 250.0);
    assert!(!biased.passed && biased.to_string().contains("its errors lean one way, by +0."), "{biased}");
    assert_eq!(biased.first_divergence.unwrap().difference.absolute, 1.0);
}
