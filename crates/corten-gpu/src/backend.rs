//! A GPU as one model uses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use corten_compile::{Backend, Precision, Program, WeightCache};
use corten_host::Lock;
use corten_ir::{Graph, Result, Value, error};

use crate::device::{self, Device, Pool};
use crate::disk::Shelf;
use crate::lower;
use crate::target::Target;
use crate::tuner::Tuner;

pub struct Gpu {
    name: String,
    pub(crate) precision: Precision,
    pub(crate) device: Arc<dyn Device>,
    /// The most threads in a block, which falls if a kernel turns out to get fewer.
    pub(crate) most_threads: AtomicUsize,
    pub(crate) pool: Arc<Pool>,
    /// The weights and kernels that the model's plans share.
    pub(crate) shared: WeightCache,
    /// Held while those are made, so that no thread finds one that another has only promised.
    preparing: Lock<()>,
    pub(crate) binaries: Shelf,
    pub(crate) tuner: Arc<Tuner>,
}

impl Gpu {
    /// Whether a backend's name is a GPU's, though this build may lack its driver.
    pub fn is_named(backend: &str) -> bool {
        matches!(backend.split(':').next(), Some("cuda" | "opencl" | "wgpu" | "ptx"))
    }

    /// Opens a backend such as `cuda`, or `cuda:1` for the second card.
    ///
    /// `ptx:90` stands for a card of compute capability 9.0 that need not be there: it writes a model's kernels to the
    /// cache's `ptx` folder, and cannot run them.
    pub fn open(name: &str, precision: Precision) -> Result<Self> {
        let (family, number) = name.split_once(':').unwrap_or((name, "0"));
        let number = number.parse().map_err(|_| error!(Backend, "backend {name:?} needs a number after the colon"))?;
        let device = device::open(family, number).map_err(|error| error.within(format_args!("backend {name:?}")))?;
        Ok(Self::on(device, name, precision))
    }

    pub(crate) fn on(device: Arc<dyn Device>, name: &str, precision: Precision) -> Self {
        Self {
            name: name.to_owned(),
            precision,
            most_threads: device.target().threads.into(),
            pool: Pool::new(device.clone()),
            shared: WeightCache::default(),
            preparing: Lock::default(),
            binaries: Shelf::new("kernels", device.identity()),
            tuner: Arc::new(Tuner::new(Shelf::new("tuning", device.identity()))),
            device,
        }
    }

    pub(crate) fn target(&self) -> Target {
        Target { threads: self.most_threads.load(Ordering::Relaxed), ..self.device.target().clone() }
    }

    /// Makes kernels for the target, and again with smaller blocks if the device had no registers for some.
    pub(crate) fn fitted<T>(&self, make: impl Fn(&Target) -> Result<T>) -> Result<T> {
        self.pool.device()?;
        let _alone = self.preparing.wait()?;
        loop {
            let target = self.target();
            match make(&target) {
                Err(_) if self.target().threads < target.threads => {}
                made => return made,
            }
        }
    }

    /// The backends that have a device on this machine.
    pub fn available() -> Vec<String> {
        let name =
            |family: &str, number: usize| if number == 0 { family.to_owned() } else { format!("{family}:{number}") };
        device::DRIVERS
            .iter()
            .flat_map(|(family, (count, _))| (0..count()).map(|number| name(family, number)))
            .collect()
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
        Ok(Box::new(self.fitted(|target| lower::lower(self, target, graph))?))
    }

    fn takes_device_memory(&self) -> bool {
        true
    }
}
