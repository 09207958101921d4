//! Small models made in memory, which try a backend or measure it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use corten::{DType, Extent, Model, Port, Result, Scalar, Tensor};
use corten_compile::Backend;
use corten_ir::{Graph, Math, Op, Reduction, Source, Type, Unary, Value, Window, dims};

type Build = Box<dyn Fn(&mut Graph, Value) -> Result<Value> + Send + Sync>;

/// A model from one input to one output.
pub(crate) struct Probe {
    input: Tensor,
    ports: [Port; 2],
    build: Build,
}

impl Source for Probe {
    fn format(&self) -> &'static str {
        "probe"
    }

    fn inputs(&self) -> &[Port] {
        &self.ports[..1]
    }

    fn outputs(&self) -> &[Port] {
        &self.ports[1..]
    }

    fn metadata(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn operators(&self) -> Vec<(String, usize)> {
        Vec::new()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![(self.build)(graph, inputs[0])?])
    }
}

/// Values with all their digits, so that no backend can store them narrower. A short run repeats, to be quick.
fn noise(dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(0);
    let run = Tensor::from_fn(dtype, &[4099], |_| match dtype.is_float() {
        true => Scalar::from(random.f64() - 0.5),
        false => Scalar::from(random.i64(0..64)),
    })?;
    Tensor::filled(dtype, shape, |bytes| {
        bytes.chunks_mut(run.bytes().len()).for_each(|chunk| chunk.copy_from_slice(&run.bytes()[..chunk.len()]));
        Ok(())
    })
}

impl Probe {
    fn new(input: Tensor, build: impl Fn(&mut Graph, Value) -> Result<Value> + Send + Sync + 'static) -> Arc<Self> {
        let shape = input.shape().iter().copied().map(Extent::Fixed).collect();
        let ports = [Port::new("x", input.dtype(), Some(shape)), Port::new("y", DType::F32, None)];
        Arc::new(Self { input, ports, build: Box::new(build) })
    }

    /// A convolution with its activation, a matmul and a softmax.
    pub fn layers() -> Result<Arc<Self>> {
        let (kernel, matrix) = (noise(DType::F32, &[3, 3, 8, 24])?, noise(DType::F32, &[24, 40])?);
        Ok(Self::new(noise(DType::F32, &[1, 14, 14, 8])?, move |graph, x| {
            let [kernel, matrix] = [&kernel, &matrix].map(|weights| graph.constant(weights.clone()));
            let x = graph.conv(x, kernel, Window::new(&[3, 3]), 1)?;
            let x = graph.compute(x.apply(Unary::Sigmoid))?;
            let x = graph.matmul(x, matrix)?;
            graph.softmax(x, 3)
        }))
    }

    /// The product of two square matrices, the second constant. `I8` stands for bytes times signed bytes.
    pub fn product(dtype: DType, side: usize) -> Result<Arc<Self>> {
        let weights = noise(dtype, &[side, side])?;
        let input = if dtype == DType::I8 { noise(DType::U8, &[side, side])? } else { weights.duplicate()? };
        Ok(Self::new(input, move |graph, x| {
            let weights = graph.constant(weights.clone());
            if dtype != DType::I8 {
                return graph.matmul(x, weights);
            }
            let operands = [x, weights, graph.full_like(DType::U8, x, 0i64)?, graph.full_like(dtype, weights, 0i64)?];
            graph.add(Op::IntegerProduct(Op::MatMul.into()), &operands, Type::new(DType::F32, dims(&[side, side])))
        }))
    }

    /// Two ways to stream about so many bytes: summing rows, which only reads, and negating, which writes half.
    pub fn streams(bytes: usize) -> Result<[Arc<Self>; 2]> {
        const ROW: usize = 4096;
        let rows = bytes / size_of::<f32>() / ROW;
        let input = noise(DType::F32, &[rows, ROW])?;
        let half = Tensor::from_memory(DType::F32, &[rows / 2, ROW], input.memory().clone(), 0)?;
        let sum = Self::new(input, |graph, x| graph.reduce(Reduction::Sum, x, &[1]));
        Ok([sum, Self::new(half, |graph, x| graph.unary(Unary::Neg, x))])
    }

    fn model(self: &Arc<Self>, backends: &[Arc<dyn Backend>]) -> Model {
        Model::on_backends(self.clone(), backends.to_vec())
    }

    pub fn run(self: &Arc<Self>, backends: &[Arc<dyn Backend>]) -> Result<Tensor> {
        Ok(self.model(backends).run([("x", self.input.clone())])?[0].clone())
    }

    /// The seconds of its longest step at best, which leaves out transfers and conversions.
    pub fn time(self: &Arc<Self>, backends: &[Arc<dyn Backend>]) -> Result<f64> {
        let model = self.model(backends);
        let run = || model.run([("x", self.input.clone())]).map(drop);
        run()?;
        model.start_recording();
        let (start, mut runs) = (Instant::now(), 0);
        while runs < 2 || (runs < 50 && start.elapsed() < Duration::from_millis(30)) {
            run()?;
            runs += 1;
        }
        let calls = model.stop_recording()?.calls;
        let longest = calls.iter().filter_map(|call| call.steps.iter().map(|span| span.duration).max());
        Ok(longest.min().unwrap_or_default().as_secs_f64().max(1e-9))
    }
}
