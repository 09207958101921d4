//! Under the address sanitizer, a step may touch only its own operands' tensors and its scratch memory.

use corten_host::guards::{GAP, allow, forbid};

use super::{Call, Step, Storage};
use crate::kernels::Frame;
use crate::ptr::Ptr;

/// The rest of the arena is forbidden until this is dropped.
pub(super) struct Guarded(Ptr<u8>, usize);

impl Guarded {
    pub fn new(call: &Call, step: &Step, frame: &Frame, arena: Ptr<u8>) -> Self {
        let bytes = call.binding.room(frame.team.size());
        forbid(arena.span(0), bytes);
        for store in step.operands.iter().map(|operand| operand.store) {
            if let Storage::Arena = call.program.stores[store].storage {
                allow(frame.starts[store].span(0), call.binding.extents[store].1);
            }
        }
        (0..frame.team.size()).for_each(|worker| allow(frame.scratch(worker).span(0).cast(), frame.scratch_each - GAP));
        Self(arena, bytes)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        allow(self.0.span(0), self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::Arc;

    use corten_compile::{Program, Work};
    use corten_ir::{DType, Dim, Layout, Result};

    use super::*;
    use crate::Shared;
    use crate::kernels::Kernel;
    use crate::program::{CpuProgram, Operand, Store};

    const LEN: usize = 16;

    /// Writes one element of its first operand.
    struct WriteAt(usize);

    impl Kernel for WriteAt {
        fn describe(&self) -> String {
            "a planted write".to_owned()
        }

        unsafe fn run(&self, frame: &Frame) -> Result<()> {
            // SAFETY: the element lies in the arena, which nothing else is using, even if it is past its tensor.
            unsafe { frame.first::<f32>(0).span(0).add(self.0).write_volatile(1.0) };
            Ok(())
        }
    }

    /// Each tensor fills a cache line, so without the gap the element after the first would be the second's.
    fn write_between_two_tensors(position: usize) {
        let stores =
            Vec::from([(); 2].map(|()| Store { storage: Storage::Arena, dtype: DType::F32, count: LEN.into() }));
        let operands = Vec::from([0, 1].map(|store| Operand { store, layout: Layout::dense(&[LEN.into()]) }));
        let step =
            Step { kernel: Box::new(WriteAt(position)), operands, origin: None, work: Work::copy(Dim::ZERO, None) };
        let shared = Arc::new(Shared { threads: 1, ..Shared::default() });
        CpuProgram::new(stores, vec![step], Vec::new(), shared).run(&[], &[]).unwrap();
    }

    #[test]
    fn a_planted_overrun_is_caught() {
        if let Ok(position) = std::env::var("PLANTED_AT") {
            return write_between_two_tensors(position.parse().unwrap());
        }
        let write_at = |position: usize| {
            let mut this_test = Command::new(std::env::current_exe().unwrap());
            this_test.arg("a_planted_overrun").env("PLANTED_AT", position.to_string()).output().unwrap()
        };
        assert!(write_at(LEN - 1).status.success());
        let report = String::from_utf8(write_at(LEN).stderr).unwrap();
        assert!(report.contains("use-after-poison") && report.contains("WRITE of size 4"), "{report}");
    }
}
