//! Finds the adapters of all three interfaces.
//!
//! Vulkan drivers shut down when the process exits. In a forked child, NVIDIA's then frees the parent's objects and
//! crashes, and Mesa's hangs. So the drivers stay loaded only once a device is wanted, and then children skip that.

use std::sync::OnceLock;

use corten_ir::Result;
use pollster::block_on;
use wgpu::{Adapter, DeviceType};

use crate::device::fork::{Started, skip_exit_handlers_in_children};
use crate::device::{found, pick};

/// How many adapters there are, and the adapters if they are kept.
static LISTED: Started<(usize, OnceLock<Vec<Adapter>>)> = Started::new();

/// The fastest kinds first.
fn list() -> Result<Vec<Adapter>> {
    let plain = wgpu::InstanceDescriptor::new_without_display_handle();
    let descriptor = wgpu::InstanceDescriptor { flags: wgpu::InstanceFlags::empty(), ..plain }.with_env();
    let mut adapters = block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::Cpu => 2,
        _ => 1,
    });
    found(adapters, "Vulkan, Metal or DirectX 12")
}

fn list_to_keep() -> Result<Vec<Adapter>> {
    list().inspect(|_| skip_exit_handlers_in_children())
}

pub fn count() -> usize {
    LISTED.get(|| list().map(|all| (all.len(), OnceLock::new()))).map_or(0, |&(count, _)| count)
}

pub fn adapter(number: usize) -> Result<&'static Adapter> {
    let (_, kept) = LISTED.get(|| list_to_keep().map(|all| (all.len(), all.into())))?;
    pick(kept.get_or_init(|| list_to_keep().unwrap_or_default()), number)
}
