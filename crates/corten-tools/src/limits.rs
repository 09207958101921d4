//! Measures the most that a backend does on this machine: its rate of arithmetic, and of traffic with memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use corten::{DType, Precision, Result};
use corten_compile::Backend;
use serde::Serialize;

use crate::probes::Probe;
use crate::steps::Step;

/// The amounts of memory over which traffic is measured. The last is beyond nearly every cache.
const WORKING_SETS: [usize; 5] = [1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20];

#[derive(Clone, Serialize)]
pub struct Limits {
    pub backend: String,
    /// Of a large matmul, by the type of its operands.
    pub gflops: BTreeMap<&'static str, f64>,
    /// From the smallest working set up.
    pub bandwidths: Vec<Bandwidth>,
    /// All of the model's weights and its largest step's other traffic, which compete for the caches.
    #[serde(skip)]
    working_set: f64,
    #[serde(skip)]
    precision: Precision,
}

#[derive(Clone, Copy, Serialize)]
pub struct Bandwidth {
    pub working_set_bytes: usize,
    pub gb_per_s: f64,
}

/// The best GFLOP/s of matmuls that grow until one takes a few milliseconds.
pub(crate) fn peak_gflops(backend: &Arc<dyn Backend>, dtype: DType) -> Result<f64> {
    let mut best: f64 = 0.0;
    for side in [192, 768, 1536, 4096] {
        let seconds = Probe::product(dtype, side)?.time(std::slice::from_ref(backend))?;
        best = best.max(2e-9 * (side as f64).powi(3) / seconds);
        if seconds > 1.5e-3 {
            break;
        }
    }
    Ok(best)
}

fn multiplied_as(dtype: DType, precision: Precision) -> &'static str {
    match (dtype, precision) {
        (DType::F32, Precision::F16) => DType::F16.name(),
        (DType::F32, Precision::BF16) => DType::BF16.name(),
        _ => dtype.name(),
    }
}

impl Limits {
    /// Measures no more than `steps` call for.
    pub(crate) fn measure(backend: &Arc<dyn Backend>, steps: &[&Step]) -> Result<Self> {
        let (mut gflops, precision) = (BTreeMap::new(), backend.precision());
        for dtype in steps.iter().map(|step| step.arithmetic) {
            if !gflops.contains_key(multiplied_as(dtype, precision)) {
                gflops.insert(multiplied_as(dtype, precision), peak_gflops(backend, dtype)?);
            }
        }
        let weights: f64 = steps.iter().map(|step| step.weight_bytes).sum();
        let working_set = weights + steps.iter().map(|step| step.bytes - step.weight_bytes).fold(0.0, f64::max);
        let mut bandwidths = Vec::new();
        for bytes in WORKING_SETS.into_iter().filter(|&bytes| bytes == WORKING_SETS[0] || bytes as f64 <= working_set) {
            let [read, copy] = Probe::streams(bytes)?.map(|probe| probe.time(std::slice::from_ref(backend)));
            bandwidths.push(Bandwidth { working_set_bytes: bytes, gb_per_s: 1e-9 * bytes as f64 / read?.min(copy?) });
        }
        Ok(Self { backend: backend.name().to_owned(), gflops, bandwidths, working_set, precision })
    }

    /// The best rate for a working set of about this size or more. Small probes fall short for want of work alone.
    fn bandwidth(&self, bytes: f64) -> f64 {
        let first = self.bandwidths.iter().rposition(|rung| rung.working_set_bytes as f64 <= bytes).unwrap_or(0);
        self.bandwidths[first..].iter().map(|rung| rung.gb_per_s * 1e9).fold(0.0, f64::max)
    }

    /// The seconds that a step's arithmetic would take at the limit, and those that its traffic would.
    ///
    /// Its activations were just written, and may be in any cache that holds them. Its weights were last read a whole
    /// call ago.
    pub(crate) fn floors(&self, step: &Step) -> [f64; 2] {
        let activations = step.bytes - step.weight_bytes;
        let traffic = activations / self.bandwidth(activations) + step.weight_bytes / self.bandwidth(self.working_set);
        [step.flops / (self.gflops[multiplied_as(step.arithmetic, self.precision)] * 1e9), traffic]
    }
}
