//! What templates need to know about a device.

use corten_ir::DType;

#[derive(Clone, Debug, Hash)]
pub struct Target {
    /// Multiprocessors, or compute units.
    pub units: usize,
    /// The most threads in a block, a power of two.
    pub threads: usize,
    /// Each aligned run of this many threads can read each other's registers. A power of two, perhaps one.
    pub subgroup: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// Shared memory is no nearer than any other, as on a CPU or a Mali.
    pub emulates_shared: bool,
    /// The largest buffer, and the most buffers that one kernel may touch.
    pub buffer_bytes: usize,
    pub operands: usize,
    /// NVIDIA's compute capability, such as 90, if kernels are printed as PTX.
    pub capability: Option<u32>,
    pub has_f64: bool,
    pub has_i64: bool,
}

impl Target {
    /// An NVIDIA card for which kernels are printed as PTX.
    pub fn nvidia(capability: u32, units: usize, shared_bytes: usize) -> Self {
        Self {
            units,
            threads: 1024,
            subgroup: crate::lang::nvidia::WARP,
            shared_bytes,
            emulates_shared: false,
            buffer_bytes: usize::MAX,
            // A kernel's parameters may take 4 KiB.
            operands: 256,
            capability: Some(capability),
            has_f64: true,
            has_i64: true,
        }
    }

    pub fn computes_in(&self, dtype: DType) -> bool {
        match dtype {
            DType::F64 => self.has_f64,
            DType::I64 | DType::U64 => self.has_i64,
            _ => !dtype.is_narrow(),
        }
    }

    /// Whether an operand may be any part of a buffer, and not only a whole one.
    pub fn has_pointers(&self) -> bool {
        self.capability.is_some()
    }

    pub fn has_mma(&self) -> bool {
        self.capability >= Some(80)
    }

    /// Whether a kernel can start while the one before it still runs.
    pub fn overlaps_kernels(&self) -> bool {
        self.capability >= Some(90)
    }

    /// Only Hopper has it: later cards do not.
    pub fn has_wgmma(&self) -> bool {
        self.capability == Some(90)
    }
}
