//! Packs right operands into the panels that the microkernel reads.

mod matrix;
mod weights;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_ir::{Layout, Result, Value};

pub(super) use self::matrix::Matrix;
pub(super) use self::weights::{Weights, room, transpose_runs};
use super::paired::{self, Balance, Balancer, PanelTerms, fixed};
use super::tile::{Format, Panel};
use crate::Shared;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;
use crate::simd::Simd;
use crate::subnormals;

/// Constant matrices as panels, one after the other in the order in which they are read.
pub(super) struct Packed {
    pages: Pages,
    pub format: Format,
    groups: usize,
    depth: usize,
    /// In each panel.
    rows: usize,
    columns: usize,
    /// Present if the columns were scaled for [`paired`] products.
    pub balance: Option<Balance>,
}

/// How weights are changed as they are packed, for a kernel that also needs its own copy of the left operand.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Treatment {
    None,
    /// Scaled, for [`paired`] products.
    Balanced,
    /// As [`Format::Pairs`].
    Rounded,
    /// As [`Format::Shorts`], or else rounded.
    Fixed,
}

impl Treatment {
    /// The fastest for a matrix of this shape, if each row on the left lies in this many `runs` of adjacent elements.
    fn choose<S: Simd>(shared: &Shared, [groups, depth, columns]: [usize; 3], runs: Option<usize>) -> Self {
        let vectors = columns.div_ceil(S::LANES);
        match runs {
            Some(runs) if shared.rounds && shared.pairs && groups == 1 && fixed::pays(depth, runs, vectors) => {
                Self::Fixed
            }
            Some(runs) if shared.rounds && vectors * depth > 32 * (runs + 1) + depth => Self::Rounded,
            Some(runs) if shared.pairs && paired::pays(depth, runs, vectors) => Self::Balanced,
            _ => Self::None,
        }
    }
}

/// Fills a panel of `float32` with some columns of a group's matrix. The vector is the thread's spare memory.
pub(super) type Fill<'a> = dyn Fn(usize, Range<usize>, &mut [f32], &mut Vec<f32>) + Sync + 'a;

impl Packed {
    pub fn bytes(&self) -> usize {
        self.pages.len()
    }

    /// Packs the constant `root`, read through `layout` as `[groups.., rows.., columns]`, once for all plans.
    /// Each row of the left operand lies in this many `runs` of adjacent elements, if it does.
    pub fn of_constant<S: Simd>(
        lowering: &Lowering<S>,
        root: Value,
        layout: &Layout,
        group_rank: usize,
        runs: Option<usize>,
    ) -> Result<Arc<Self>> {
        let (simd, key) = (lowering.simd, (lowering.graph[root].fingerprint, layout, group_rank, runs));
        lowering.shared.weights.get_or_prepare(key, || {
            let weights = Weights::of(lowering, root, layout, group_rank)?;
            let (shape, treatment) = (weights.shape(), Treatment::choose::<S>(lowering.shared, weights.shape(), runs));
            Self::new(lowering, shape, weights.narrow_format(), treatment, &|group, columns, panel, spare| {
                weights.read(simd, group, columns, panel, spare);
            })
        })
    }

    /// Packs `[groups, depth, columns]` numbers in parallel, in the `narrow` format if that holds them all.
    pub fn new<S: Simd>(
        lowering: &Lowering<S>,
        [groups, depth, columns]: [usize; 3],
        narrow: Option<Format>,
        treatment: Treatment,
        fill: &Fill,
    ) -> Result<Self> {
        let formats = match treatment {
            Treatment::Fixed => [Some(Format::Shorts), Some(Format::Pairs)],
            Treatment::Rounded => [None, Some(Format::Pairs)],
            _ => [narrow.filter(|_| !S::IS_FALLBACK), Some(Format::F32)],
        };
        let mut spoiled: Option<Pages> = None;
        for format in formats.into_iter().flatten() {
            let rows = match format {
                Format::Shorts => fixed::lanes_for(depth),
                Format::Pairs => depth.div_ceil(2),
                _ => depth,
            };
            let len = groups * rows * columns.next_multiple_of(S::LANES) * format.size();
            let pages = match spoiled.take().filter(|pages| pages.len() >= len) {
                Some(pages) => pages.truncated(len),
                None => lowering.shared.slab.take(len)?,
            };
            let packed = Self { pages, format, groups, depth, rows, columns, balance: None };
            let balancer = packed.balancer::<S>(treatment, fill);
            if packed.fill(lowering, fill, balancer.as_ref()) {
                return Ok(Self { balance: balancer.map(Balancer::finish), ..packed });
            }
            spoiled = Some(packed.pages);
        }
        unreachable!("the last format holds every weight")
    }

    fn balancer<S: Simd>(&self, treatment: Treatment, fill: &Fill) -> Option<Balancer> {
        let (panels, first) = (self.groups * self.columns.div_ceil(S::PANEL), 0..self.columns.min(S::PANEL));
        if self.format != Format::Shorts {
            return (treatment == Treatment::Balanced).then(|| Balancer::of_floats(panels, self.depth));
        }
        let mut sample = vec![0.0; self.depth * first.len().next_multiple_of(S::LANES)];
        fill(0, first, &mut sample, &mut Vec::new());
        Some(Balancer::of_shorts(panels, self.depth, &sample))
    }

    /// Whether the format held every number.
    fn fill<S: Simd>(&self, lowering: &Lowering<S>, fill: &Fill, balancer: Option<&Balancer>) -> bool {
        let staged_rows = if self.format == Format::Shorts { 2 * self.rows } else { self.depth };
        let (simd, team) = (lowering.simd, Team::gather(lowering.shared.threads));
        let (panels, exact) = (self.columns.div_ceil(S::PANEL), AtomicBool::new(true));
        team.share(self.groups * panels, self.pages.len(), &|tasks| {
            let (mut staged, mut spare) = (Vec::new(), Vec::new());
            for task in tasks.take_while(|_| exact.load(Ordering::Relaxed)) {
                let (panel, column) = (self.panel::<S>(task / panels, task % panels), task % panels * S::PANEL);
                let (len, width) = (self.rows * panel.row_bytes::<S>(), panel.columns.next_multiple_of(S::LANES));
                self.pages.populate(self.offset::<S>(task / panels, task % panels), len);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                let bytes = unsafe { std::slice::from_raw_parts_mut(panel.start.span(len), len) };
                let (numbers, narrow) = match self.format {
                    Format::F32 => (bytemuck::cast_slice_mut(bytes), None),
                    _ => (room(&mut staged, staged_rows * width), Some(bytes)),
                };
                let (own, padding) = numbers.split_at_mut(self.depth * width);
                padding.fill(0.0);
                fill(task / panels, column..column + panel.columns, own, &mut spare);
                subnormals::flush(simd, own);
                // SAFETY: fixed point is chosen only where the processor multiplies it.
                if balancer.is_some_and(|balancer| !unsafe { balancer.scale(simd, task, numbers, panel.columns) }) {
                    exact.store(false, Ordering::Relaxed);
                }
                if self.format == Format::Pairs {
                    // SAFETY: weights are rounded only where the processor multiplies them so, and all rows are staged.
                    unsafe { Panel::of(Ptr::of_mut(numbers), panel.columns).rounded(simd, self.depth) };
                }
                if narrow.is_some_and(|bytes| !self.format.store(numbers, bytes)) {
                    exact.store(false, Ordering::Relaxed);
                }
            }
        });
        exact.into_inner()
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.groups, self.depth, self.columns]
    }

    #[inline]
    pub fn terms<S: Simd>(&self, group: usize, index: usize) -> Option<&PanelTerms> {
        Some(&self.balance.as_ref()?.panels[group * self.columns.div_ceil(S::PANEL) + index])
    }

    #[inline]
    fn offset<S: Simd>(&self, group: usize, index: usize) -> usize {
        (group * self.columns.next_multiple_of(S::LANES) + index * S::PANEL) * self.rows * self.format.size()
    }

    #[inline]
    pub fn panel<S: Simd>(&self, group: usize, index: usize) -> Panel {
        let start = self.pages.start::<u8>().add(self.offset::<S>(group, index));
        Panel { start, format: self.format, columns: S::PANEL.min(self.columns - index * S::PANEL) }
    }
}
