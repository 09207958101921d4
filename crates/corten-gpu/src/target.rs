//! What templates need to know about a device.

#[derive(Clone, Debug, Hash)]
pub struct Target {
    /// Multiprocessors, or compute units.
    pub units: usize,
    /// The most threads in a block, a power of two.
    pub threads: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// NVIDIA's compute capability, such as 90, if kernels are printed as PTX.
    pub capability: Option<u32>,
    pub has_f64: bool,
}

impl Target {
    /// Whether the threads of a warp can read each other's registers.
    pub fn has_shuffles(&self) -> bool {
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
