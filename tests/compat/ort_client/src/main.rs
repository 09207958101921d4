//! An ordinary user of the `ort` crate. It prints what it is told, which must not depend on the library that it loads.

use ort::environment::{Environment, GlobalThreadPoolOptions};
use ort::memory::Allocator;
use ort::session::builder::{GraphOptimizationLevel, PrepackedWeights};
use ort::session::{OutputSelector, RunOptions, Session, SessionOutputs};
use ort::value::{Sequence, Tensor, TensorRef, TensorValueType};
use ort::{Result, inputs};

fn rows(count: usize, step: f32) -> Result<Tensor<f32>> {
    Tensor::from_array(([count, 3], Vec::from_iter((0..3 * count).map(|at| at as f32 * step))))
}

fn show(outputs: SessionOutputs) -> Result<()> {
    outputs.iter().try_for_each(|(name, value)| value.try_extract_tensor::<f32>().map(|own| println!("{name} {own:?}")))
}

fn describe(session: &Session) -> Result<()> {
    session.inputs().iter().chain(session.outputs()).for_each(|port| println!("{} {:?}", port.name(), port.dtype()));
    let own = session.metadata()?;
    println!("{:?}", [own.producer(), own.name(), own.domain(), own.description(), own.graph_description()]);
    println!("{:?} {:?} {:?} {:?}", own.version(), own.custom_keys()?, own.custom("producer"), own.custom("opset"));
    Ok(())
}

fn run(session: &mut Session) -> Result<()> {
    let borrowed = [1f32, 2.0, 3.0];
    show(session.run(inputs!["b" => rows(1, 2.0)?, "a" => TensorRef::from_array_view(([1, 3], &borrowed[..]))?])?)?;
    show(session.run(inputs![rows(4, 1.0)?, rows(4, 3.0)?])?)?;
    let options = RunOptions::new()?.with_outputs(OutputSelector::no_default().with("add"));
    show(session.run_with_options(inputs![rows(2, 1.0)?, rows(2, 3.0)?], &options)?)?;
    show(pollster::block_on(session.run_async(inputs![rows(2, 5.0)?, rows(2, 3.0)?], &options)?)?)
}

fn bind(session: &mut Session) -> Result<()> {
    let (mut binding, allocator) = (session.create_binding()?, Allocator::default());
    binding.bind_input("b", &rows(2, 1.0)?)?;
    binding.bind_output("minus", Tensor::<f32>::new(&allocator, [2usize, 3])?)?;
    binding.bind_output_to_device("add", &allocator.memory_info())?;
    for step in [2.0, 7.0] {
        binding.bind_input("a", &rows(2, step)?)?;
        show(session.run_binding(&binding)?)?;
    }
    Ok(())
}

fn sequences(environment: &Environment) -> Result<()> {
    let mut session = Session::builder(environment)?.commit_from_file("sequence.onnx")?;
    describe(&session)?;
    let (list, last) = (Sequence::new([rows(1, 1.0)?])?, rows(2, 2.0)?);
    let outputs = session.run(inputs![&list, &last])?;
    outputs[0]
        .try_extract_sequence::<TensorValueType<f32>>()?
        .iter()
        .for_each(|own| println!("{:?}", own.extract_tensor()));
    Ok(())
}

fn fail(environment: &Environment, session: &mut Session) -> Result<()> {
    let (stopped, integers) = (RunOptions::new()?, Tensor::from_array(([1, 3], vec![1i64; 3]))?);
    stopped.terminate()?;
    let errors = [
        Session::builder(environment)?.commit_from_memory(b"no model").err(),
        session.run(inputs![integers, rows(1, 1.0)?]).err(),
        session.run(inputs!["a" => rows(1, 1.0)?, "c" => rows(1, 1.0)?]).err(),
        session.run_with_options(inputs![rows(1, 1.0)?, rows(1, 1.0)?], &stopped).err(),
    ];
    println!("{:?}", errors.map(|error| error.map(|error| error.code())));
    Ok(())
}

fn main() -> Result<()> {
    let pool = GlobalThreadPoolOptions::default().with_intra_threads(2)?;
    let environment = ort::init().with_telemetry(false).with_global_thread_pool(pool).build()?;
    eprintln!("{}", ort::info());
    let builder = Session::builder(&environment)?.with_optimization_level(GraphOptimizationLevel::Level3)?;
    let mut session = builder.with_memory_pattern(false)?.commit_from_file("difference.onnx")?;
    describe(&session)?;
    run(&mut session)?;
    bind(&mut session)?;
    fail(&environment, &mut session)?;
    sequences(&environment)?;

    let builder = Session::builder(&environment)?.with_intra_threads(1)?.with_dimension_override("rows", 5)?;
    let mut builder = builder.with_prepacked_weights(&PrepackedWeights::new())?;
    let mut session = builder.commit_from_memory(&std::fs::read("difference.onnx").expect("the test wrote it"))?;
    describe(&session)?;
    show(session.run(inputs![rows(5, 1.0)?, rows(5, 3.0)?])?)
}
