//! Threads, stops and panics through the Rust API. The thread and leak sanitizers run these.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use corten::{Cancel, DType, ErrorKind, Extent, Model, Options, Port, Result, Tensor};
use corten_ir::{Binary, Graph, Source, Value};

fn example(options: Options) -> Model {
    Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/shapes/model.onnx"), &options).unwrap()
}

fn logits(model: &Model, batch: usize) -> Result<Vec<u8>> {
    let image = Tensor::from_fn(DType::F32, &[batch, 3, 48, 48], |index| ((index % 251) as f64 / 251.0).into())?;
    Ok(model.run([("image", image)])?[0].bytes().to_vec())
}

#[test]
fn threads_share_models_while_some_are_stopped() {
    let alone = example(Options::default().with_threads(1));
    let wanted = [1, 2, 3, 7].map(|batch| (batch, logits(&alone, batch).unwrap()));
    let models = [2, 3].map(|threads| example(Options::default().with_threads(threads)));
    let rounds = || wanted.iter().cycle().zip(models.iter().cycle().skip(1)).zip(0..12);
    thread::scope(|scope| {
        for is_hurried in [true, true, false, false] {
            scope.spawn(move || {
                for (((batch, wanted), model), round) in rounds() {
                    let cancel =
                        if is_hurried { Cancel::after(Duration::from_micros(50 << round)) } else { Cancel::new() };
                    match cancel.during(|| logits(model, *batch)) {
                        Ok(got) => assert!(got == *wanted),
                        Err(error) => assert!(is_hurried && error.kind() == ErrorKind::TimedOut, "{error}"),
                    }
                }
            });
        }
    });
}

#[test]
fn stopped_plans_use_none_of_the_limit_up() {
    let model = example(Options::default().with_memory_limit(4 << 20));
    let stopped = |checks: usize| {
        let count = Cell::new(0);
        let ask = || (count.replace(count.get() + 1) == checks).then_some(corten_host::Refusal::Cancelled);
        corten_host::watched(&ask, || logits(&model, 1)).is_err_and(|error| error.kind() == ErrorKind::Cancelled)
    };
    // It is stopped at each point in turn, until there is none left.
    assert!((0..).take_while(|&checks| stopped(checks)).count() > 5);
    assert!(logits(&model, 1).unwrap() == logits(&example(Options::default()), 1).unwrap());
    assert_eq!(logits(&model, 4000).unwrap_err().kind(), ErrorKind::Memory);
}

/// Doubles its input, but panics when it is first lowered.
struct Unsteady([Port; 1], AtomicBool);

impl Source for Unsteady {
    fn format(&self) -> &'static str {
        "test"
    }

    fn inputs(&self) -> &[Port] {
        &self.0
    }

    fn outputs(&self) -> &[Port] {
        &self.0
    }

    fn metadata(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        Vec::new()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        assert!(self.1.swap(true, Ordering::Relaxed), "a planted fault");
        Ok(vec![graph.binary(Binary::Add, inputs[0], inputs[0])?])
    }
}

#[test]
fn a_model_outlives_a_panic_on_a_small_stack() {
    let source = Unsteady([Port::new("x", DType::F32, Some(vec![Extent::Unknown]))], AtomicBool::new(false));
    let model = Model::from_source(Box::new(source), &Options::default()).unwrap();
    let run = || model.run([("x", Tensor::new(&[1], vec![2f32]).unwrap())]).unwrap()[0].to_floats();
    let panics = || catch_unwind(AssertUnwindSafe(run)).is_err();
    assert!(
        thread::scope(|scope| thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, panics).unwrap().join())
            .unwrap()
    );
    assert_eq!(run(), [4.0]);
}
