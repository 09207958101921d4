//! A GPU as one model uses it.

use std::sync::Arc;

use corten_compile::{Backend, Precision, Program, WeightCache};
use corten_ir::{Graph, Result, Value, error};

use crate::device::{self, Device, Pool};
use crate::disk::Shelf;
use crate::lower;
use crate::tuner::Tuner;

pub struct Gpu {
    name: String,
    pub(crate) precision: Precision,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) pool: Arc<Pool>,
    /// The weights and kernels that the model's plans share.
    pub(crate) shared: WeightCache,
    pub(crate) binaries: Shelf,
    pub(crate) tuner: Arc<Tuner>,
}

impl Gpu {
    /// The families of backend that [`Gpu::open`] knows.
    pub const FAMILIES: [&str; 3] = ["cuda", "opencl", "ptx"];

    /// Opens a backend such as `cuda`, or `cuda:1` for the second card.
    ///
    /// `ptx:90` stands for a card of compute capability 9.0 that need not be there: it writes a model's kernels to the
    /// cache's `ptx` folder, and cannot run them.
    pub fn open(name: &str, precision: Precision) -> Result<Self> {
        let (family, number) = name.split_once(':').unwrap_or((name, "0"));
        let number = number.parse().map_err(|_| error!(Backend, "backend {name:?} needs a number after the colon"))?;
        let device = device::open(family, number).map_err(|error| error.within(format_args!("backend {name:?}")))?;
        Ok(Self {
            name: name.to_owned(),
            precision,
            pool: Pool::new(device.clone()),
            shared: WeightCache::default(),
            binaries: Shelf::new("kernels", device.identity()),
            tuner: Arc::new(Tuner::new(Shelf::new("tuning", device.identity()))),
            device,
        })
    }

    /// The backends that have a device on this machine.
    pub fn available() -> Vec<String> {
        let counts = [
            #[cfg(feature = "cuda")]
            ("cuda", device::cuda::count()),
            #[cfg(feature = "opencl")]
            ("opencl", device::opencl::count()),
        ];
        let names = |(family, count): (&'static str, usize)| {
            (0..count).map(move |number| if number == 0 { family.to_owned() } else { format!("{family}:{number}") })
        };
        counts.into_iter().flat_map(names).collect()
    }

    /// The device and its driver, for people.
    pub fn identity(&self) -> &str {
        self.device.identity()
    }
}

impl Backend for Gpu {
    fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> Option<String> {
        Some(self.identity().to_owned())
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn supports(&self, graph: &Graph, value: Value) -> bool {
        lower::supports(graph, value, self.device.target())
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        Ok(Box::new(lower::lower(self, graph)?))
    }

    fn takes_device_memory(&self) -> bool {
        true
    }
}
