//! Runs a bound program's steps.

use std::borrow::Cow;

use corten_ir::{Result, Tensor, ensure};

use super::{Binding, CpuProgram, Storage};
use crate::kernels::Frame;
use crate::pool::Team;
use crate::ptr::Ptr;

/// Is called with the number of each step before it runs, and with the number of all after the last.
pub(super) type Boundary<'a> = dyn FnMut(usize) + Send + 'a;

/// One call's operands.
pub(super) struct Call<'a> {
    pub program: &'a CpuProgram,
    pub binding: &'a Binding,
    pub inputs: &'a [Tensor],
    pub outputs: Vec<Ptr<u8>>,
    pub entries: usize,
}

impl Call<'_> {
    /// Runs every step on one entry.
    ///
    /// # Safety
    /// Nothing else uses this entry's part of the outputs, or `arena`, which has room for the team's scratch memory too.
    pub unsafe fn run(&self, entry: usize, team: &Team, arena: Ptr<u8>, boundary: &mut Boundary) -> Result<()> {
        let (CpuProgram { stores, steps, .. }, binding) = (self.program, self.binding);
        let mut starts: Vec<Ptr<u8>> = Vec::with_capacity(stores.len());
        for (store, &(offset, len)) in stores.iter().zip(&binding.extents) {
            let part = |whole: Ptr<u8>, offset: usize| Ptr::new(whole.add(offset).span(len), len);
            starts.push(match &store.storage {
                Storage::Input(number) => {
                    let (bytes, all) = (self.inputs[*number].bytes(), len * self.entries);
                    ensure!(bytes.len() == all, Backend, "input {number} has {} bytes, not {all}", bytes.len());
                    part(Ptr::of(bytes), entry * len)
                }
                Storage::Weight(pages) => pages.start(),
                Storage::Arena => Ptr::new(arena.add(offset).span(0), len),
                Storage::Windows => Ptr::of(&[]),
                Storage::Output(number) => part(self.outputs[*number], entry * len),
            });
        }
        let mut until_check = binding.checks_every;
        for (index, (step, layouts)) in steps.iter().zip(&binding.layouts).enumerate() {
            boundary(index);
            let frame = Frame {
                team,
                symbols: &binding.symbols,
                layouts,
                operands: &step.operands,
                starts: &starts,
                scratch: arena.add(binding.memory.arena.bytes),
                scratch_each: binding.scratch_each,
                later: (&steps[index + 1..], &binding.layouts[index + 1..]),
                windows: [None; 2],
            };
            #[cfg(corten_guards)]
            let _guarded = super::guards::Guarded::new(self, step, &frame, arena);
            // SAFETY: `bind` checked the operands against their stores, and the stores against each other. Steps write
            // only to the arena and the results, for which the caller answers.
            unsafe { step.kernel.run(&frame) }.map_err(|error| {
                error.within(step.origin.as_deref().map_or_else(|| step.kernel.describe().into(), Cow::Borrowed))
            })?;
            until_check = if until_check > 1 { until_check - 1 } else { binding.checks_every };
            // A step that was cut short must be the last.
            if until_check == binding.checks_every { corten_host::check() } else { corten_host::stopped() }?;
        }
        boundary(steps.len());
        Ok(())
    }
}
