//! Codes in the order in which a product reads them.

use corten_ir::{Op, Result, Value};

use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::{Ptr, Rows};
use crate::simd::Simd;

/// Panel after panel, and in each block after block. A block is some rows of one 32-bit word per column: its scales,
/// its zero points unless all are equal, and then its codes, lowest bits first.
pub(super) struct Weights {
    pages: Pages,
    pub bits: usize,
    pub blocks: usize,
    /// Codes per block.
    pub block: usize,
    pub common_zero_point: Option<f32>,
}

impl Weights {
    /// `unpacked` is a constant [`Op::Unpack`] of shape `[columns, blocks, block]`.
    pub fn pack<S: Simd>(lowering: &Lowering<S>, unpacked: Value) -> Result<Self> {
        let graph = lowering.graph;
        let node = &graph[unpacked];
        let (Op::Unpack { bits }, Some(&[columns, blocks, block])) = (&node.op, graph.fixed_shape(unpacked).as_deref())
        else {
            unreachable!("the node was matched");
        };
        let common_zero_point = graph.as_scalar(node.inputs[2]).map(|zero_point| zero_point.float() as f32);
        let parts = [1, 2, 0].into_iter().filter(|&part| part != 2 || common_zero_point.is_none());
        let tensors = parts.map(|part| graph.fold(node.inputs[part])).collect::<Result<Vec<_>>>()?;
        let words: Vec<&[[u8; 4]]> = tensors.iter().map(|tensor| tensor.bytes().as_chunks().0).collect();

        let (panels, per_column) =
            (columns.div_ceil(S::PANEL), words.iter().map(|words| words.len() / columns).sum::<usize>());
        let pages = lowering.shared.slab.take(panels * S::PANEL * per_column * 4)?;
        let weights = Self { pages, bits: *bits, blocks, block, common_zero_point };
        Team::gather(lowering.shared.threads).share(panels, weights.pages.len(), &|tasks| {
            for panel in tasks {
                let (first, mut to) = (panel * S::PANEL, weights.block::<S>(panel, 0).start.cast::<[u8; 4]>());
                for (index, words) in (0..blocks).flat_map(|index| words.iter().map(move |words| (index, words))) {
                    let len = words.len() / columns / blocks;
                    for word in index * len..(index + 1) * len {
                        for column in first..first + S::PANEL {
                            // SAFETY: the panel has a place for each word of each of its columns, and is this task's.
                            unsafe { to.write(words.get(column * blocks * len + word).copied().unwrap_or_default()) };
                            to = to.add(1);
                        }
                    }
                }
            }
        });
        tensors.iter().for_each(|tensor| tensor.release());
        Ok(weights)
    }

    /// The rows of a block that come before its codes.
    #[inline(always)]
    pub fn header(&self) -> usize {
        1 + usize::from(self.common_zero_point.is_none())
    }

    #[inline(always)]
    pub fn block<S: Simd>(&self, panel: usize, index: usize) -> Rows {
        let start: Ptr<f32> = self.pages.start();
        Rows::dense(start, S::PANEL)
            .from((panel * self.blocks + index) * (self.header() + self.block * self.bits / 32), 0)
    }
}
