//! Where a program's temporary tensors lie.

use corten_compile::{Arena, Block, MemoryMap};
use corten_ir::Result;

use crate::target::Target;

const ALIGNMENT: usize = 256;

pub struct Scratch {
    /// The size of each buffer.
    pub buffers: Vec<usize>,
    /// For each block, its buffer and its offset there.
    pub places: Vec<(usize, usize)>,
    /// The buffers as if they lay end to end.
    pub map: MemoryMap,
}

impl Scratch {
    /// `blocks` are sorted by their first step.
    pub fn plan(blocks: Vec<Block>, target: &Target) -> Result<Self> {
        if !target.has_pointers() {
            return Self::in_whole_buffers(blocks);
        }
        let map = MemoryMap::of(blocks, ALIGNMENT)?;
        Ok(Self {
            buffers: vec![map.arena.bytes],
            places: map.arena.offsets.iter().map(|&offset| (0, offset)).collect(),
            map,
        })
    }

    /// Each block takes the idle buffer that is nearest its size. A device's limit on buffers then bounds single tensors
    /// and not their sum, and no kernel reads and writes one buffer, which wgpu forbids.
    fn in_whole_buffers(blocks: Vec<Block>) -> Result<Self> {
        let (mut buffers, mut busy_until, mut places) = (Vec::<usize>::new(), Vec::<usize>::new(), Vec::new());
        for block in &blocks {
            let idle = (0..buffers.len()).filter(|&buffer| busy_until[buffer] < block.first);
            let buffer = idle.min_by_key(|&buffer| buffers[buffer].abs_diff(block.bytes)).unwrap_or(buffers.len());
            buffers.resize(buffers.len().max(buffer + 1), 0);
            busy_until.resize(buffers.len(), 0);
            (buffers[buffer], busy_until[buffer]) = (buffers[buffer].max(block.bytes), block.last);
            places.push((buffer, 0));
        }
        let offsets = places.iter().map(|&(buffer, _)| buffers[..buffer].iter().sum()).collect();
        let arena = Arena { offsets, bytes: buffers.iter().sum() };
        arena.check(&blocks)?;
        Ok(Self { buffers, places, map: MemoryMap { blocks, arena, alignment: 1, scratch_bytes: 0 } })
    }
}
