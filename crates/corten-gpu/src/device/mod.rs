//! What a driver must offer: memory, a compiler, and a way to run a list of kernels.

#[cfg(feature = "cuda")]
pub mod cuda;
mod offline;
#[cfg(feature = "opencl")]
pub mod opencl;
mod pool;

use std::any::Any;
use std::sync::Arc;

use corten_ir::{Memory, Result, Tensor, bail};

pub use pool::{Lease, Pool};

use crate::lang::Kernel;
use crate::lang::nvidia::TensorMap;
use crate::target::Target;

/// A buffer or a kernel, of a type that only its device knows.
pub type Resource = Arc<dyn Any + Send + Sync>;

fn own<T: Any>(resource: &Resource) -> &T {
    resource.downcast_ref().expect("a device is given only what it has made")
}

#[derive(Clone)]
pub struct Place {
    pub buffer: Resource,
    pub offset: usize,
}

impl From<Resource> for Place {
    fn from(buffer: Resource) -> Self {
        Self { buffer, offset: 0 }
    }
}

#[derive(Clone)]
pub enum Location {
    Fixed(Place),
    /// The place with this number among those that each run is given.
    Port(usize),
}

impl Location {
    fn resolve<'a>(&'a self, ports: &'a [Place]) -> &'a Place {
        match self {
            Self::Fixed(place) => place,
            Self::Port(number) => &ports[*number],
        }
    }
}

/// The value of a [`Parameter`](crate::lang::Parameter).
pub enum Argument {
    Memory(Location),
    Size(u32),
    TensorMap(Location, TensorMap<usize>),
    Fault,
}

pub struct Launch {
    pub function: Resource,
    pub blocks: usize,
    pub threads: usize,
    pub cluster: usize,
    pub shared_bytes: usize,
    pub arguments: Vec<Argument>,
    /// Weights that a later launch will read, and their size. It pays to start fetching them now.
    pub upcoming: Option<(Place, usize)>,
}

/// One device, as one model uses it. Transfers and runs happen in the order in which they are asked for.
pub trait Device: Send + Sync {
    fn target(&self) -> &Target;

    /// Names the device and its driver. Binaries and tuning results serve only the identity that made them.
    fn identity(&self) -> &str;

    fn print(&self, kernel: &Kernel) -> String;

    fn assemble(&self, source: &str) -> Result<Vec<u8>>;

    fn load(&self, binary: &[u8], kernel: &Kernel) -> Result<Resource>;

    fn allocate(&self, bytes: usize) -> Result<Resource>;

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()>;

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()>;

    fn sequence(&self, launches: Vec<Launch>) -> Result<Box<dyn Sequence>>;

    /// Where a tensor that is already on this device lies, and what holds it if it had to be moved to be aligned.
    fn find(&self, _tensor: &Tensor, _pool: &Arc<Pool>) -> Result<Option<(Place, Option<Lease>)>> {
        Ok(None)
    }

    /// The lease as the memory of a tensor that stays on the device, if there can be such tensors.
    fn lend(&self, lease: Lease) -> Result<Arc<dyn Memory>, Lease> {
        Err(lease)
    }
}

/// Launches that run one after the other, again and again.
pub trait Sequence: Send {
    /// Returns the words of [`Parameter::Fault`](crate::lang::Parameter::Fault). If it `may_detach` and no launch can
    /// fault, it need not wait for the end: the results are then ready in the order of the device's default stream.
    fn run(&mut self, ports: &[Place], may_detach: bool) -> Result<[u32; 4]>;

    /// Runs once more, and returns the seconds that each launch took.
    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>>;
}

pub fn open(family: &str, number: usize) -> Result<Arc<dyn Device>> {
    Ok(match family {
        #[cfg(feature = "cuda")]
        "cuda" => Arc::new(cuda::Cuda::open(number)?),
        #[cfg(feature = "opencl")]
        "opencl" => Arc::new(opencl::OpenCl::open(number)?),
        "ptx" => Arc::new(offline::Offline::new(number as u32)?),
        _ => bail!(Backend, "this build of Corten was made without it"),
    })
}
