//! What a driver must offer: memory, a compiler, and a way to run a list of kernels.

#[cfg(feature = "cuda")]
pub mod cuda;
mod fork;
mod offline;
#[cfg(feature = "opencl")]
pub mod opencl;
mod pool;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::any::Any;
use std::sync::Arc;

use corten_ir::{Memory, Result, Tensor, ensure, error};

pub use fork::Local;
pub use pool::{Lease, Pool};

use crate::lang::Kernel;
use crate::lang::nvidia::TensorMap;
use crate::target::Target;

/// A buffer or a kernel, of a type that only its device knows.
pub type Resource = Arc<dyn Any + Send + Sync>;

fn resource(object: impl Any + Send + Sync) -> Resource {
    Arc::new(Local::new(object))
}

fn own<T: Any>(resource: &Resource) -> &T {
    resource.downcast_ref::<Local<T>>().expect("a device is given only what it has made")
}

#[derive(Clone)]
pub struct Place {
    pub buffer: Resource,
    /// Zero, unless the target [has pointers](Target::has_pointers).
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

impl Argument {
    /// The buffer that it names, if it is memory.
    fn buffer<'a>(&'a self, ports: &'a [Place], fault: Option<&'a Resource>) -> Option<&'a Resource> {
        match self {
            Self::Memory(location) | Self::TensorMap(location, _) => Some(&location.resolve(ports).buffer),
            Self::Fault => fault,
            Self::Size(_) => None,
        }
    }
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

impl Launch {
    fn can_fault(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument, Argument::Fault))
    }
}

/// One device, which models may share. Transfers and runs happen in the order in which they are asked for.
pub trait Device: Send + Sync {
    fn target(&self) -> &Target;

    /// Names the device and its driver. Binaries and tuning results serve only the identity that made them.
    fn identity(&self) -> &str;

    fn print(&self, kernel: &Kernel) -> String;

    /// The loaded kernel, and a binary from which it loads faster next time, or no bytes.
    fn compile(&self, source: &str, kernel: &Kernel) -> Result<(Resource, Vec<u8>)>;

    fn load(&self, binary: &[u8], source: &str, kernel: &Kernel) -> Result<Resource>;

    /// A kernel that needs many registers may not get all the threads that it was written for.
    fn most_threads(&self, _function: &Resource) -> usize {
        usize::MAX
    }

    fn allocate(&self, bytes: usize) -> Result<Resource>;

    fn write(&self, to: &Place, bytes: &[u8]) -> Result<()>;

    fn read(&self, from: &Place, bytes: &mut [u8]) -> Result<()>;

    /// Waits for all that was asked for.
    fn finish(&self) -> Result<()>;

    fn sequence(self: Arc<Self>, launches: Vec<Launch>) -> Result<Box<dyn Sequence>>;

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
    /// Unless a launch can fault, it need not wait for the end. If it `may_detach`, the results are ready in the order
    /// of the device's default stream.
    fn run(&mut self, ports: &[Place], may_detach: bool) -> Result<Option<Fault>>;

    /// Runs once more, and returns the seconds that each launch took.
    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>>;
}

/// An index outside its axis, by the number of the check that found it.
pub struct Fault {
    pub check: usize,
    pub size: u32,
    pub index: i64,
}

impl Fault {
    /// From the words of [`Parameter::Fault`](crate::lang::Parameter::Fault).
    fn read([check, size, low, high]: [u32; 4]) -> Option<Self> {
        (check > 0).then_some(Self { check: check as usize, size, index: i64::from(high) << 32 | i64::from(low) })
    }
}

/// How many devices a driver has, and how to open one of them.
type Driver = (fn() -> usize, fn(usize) -> Result<Arc<dyn Device>>);

/// The drivers in this build, by the names of their backends.
pub const DRIVERS: &[(&str, Driver)] = &[
    #[cfg(feature = "cuda")]
    ("cuda", (cuda::count, cuda::open)),
    #[cfg(feature = "opencl")]
    ("opencl", (opencl::count, opencl::open)),
    #[cfg(feature = "wgpu")]
    ("wgpu", (wgpu::count, wgpu::open)),
    ("ptx", (|| 0, offline::open)),
];

pub fn open(family: &str, number: usize) -> Result<Arc<dyn Device>> {
    let driver = DRIVERS.iter().find(|(name, _)| *name == family);
    driver
        .map_or_else(|| Err(error!(Backend, "this build of Corten was made without it")), |(_, (_, open))| open(number))
}

fn found<T>(devices: Vec<T>, interface: &str) -> Result<Vec<T>> {
    ensure!(!devices.is_empty(), Backend, "no driver for {interface} with a device was found");
    Ok(devices)
}

fn pick<T>(devices: &[T], number: usize) -> Result<&T> {
    devices.get(number).ok_or_else(|| error!(Backend, "its drivers have only {} device(s)", devices.len()))
}
