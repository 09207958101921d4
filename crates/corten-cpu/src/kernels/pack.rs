//! Packs right operands into the panels that the microkernel reads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use corten_ir::{Layout, Result, Strided, Value};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use parking_lot::Mutex;

use super::paired::{self, Balance, PanelTerms};
use super::tile::{Format, Panel};
use crate::Shared;
use crate::axes::{Axes, chunks};
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::{Ptr, Rows};
use crate::simd::{MOST_LANES, Simd, Vector};

/// How many weights must fit a narrow format before all are tried in it.
const SAMPLE: usize = 1024;

/// A matrix whose rows may lie along several axes.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub start: Ptr<f32>,
    pub rows: Axes<'a>,
    pub across: isize,
}

impl<'a> Matrix<'a> {
    /// One matrix of an operand laid out as `[groups.., rows.., columns]`.
    pub fn of(first: Ptr<f32>, layout: &'a Strided, group_rank: usize, group: usize) -> Self {
        let last = layout.shape.len() - 1;
        let start = first.offset(Axes::of(layout, ..group_rank).offset(group));
        Self { start, rows: Axes::of(layout, group_rank..last), across: layout.strides[last] }
    }

    /// Writes a block, no wider than a panel, as a panel at `to`.
    ///
    /// # Safety
    /// The block lies inside the matrix, and the panel's memory is this thread's.
    pub unsafe fn pack<S: Simd>(self, simd: S, rows: Range<usize>, columns: Range<usize>, to: Ptr<f32>) -> Panel {
        let (start, width) = (self.start.offset(columns.start as isize * self.across), columns.len());
        let down = self.rows.strides.last().copied().unwrap_or(0);
        simd.enter(
            #[inline(always)]
            || {
                let mut table = [0; MOST_LANES];
                for batch in chunks(rows.clone(), S::LANES) {
                    let to = Rows::dense(to, width.next_multiple_of(S::LANES)).from(batch.start - rows.start, 0);
                    let offsets = self.rows.offsets(batch, &mut table);
                    let is_run = offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
                    for lanes in chunks(0..width, S::LANES) {
                        let (from, to) = (start.offset(lanes.start as isize * self.across), to.from(0, lanes.start));
                        // A panel gathers more streams than the processor foresees.
                        let (later, spacing) = if is_run {
                            (4 * S::LANES as isize, self.across)
                        } else {
                            (S::LANES as isize * down, down)
                        };
                        (0..S::LANES as isize)
                            .for_each(|line| from.offset(offsets[0] + later + line * spacing).prefetch());
                        // SAFETY: the caller's promise.
                        unsafe { pack_block(simd, from, offsets, (self.across, is_run), to, lanes.len()) };
                    }
                }
            },
        );
        Panel::of(to, width)
    }
}

/// Packs one vector of each row at `offsets`. If they `is_run`, the source is transposed.
#[inline(always)]
unsafe fn pack_block<S: Simd>(
    simd: S,
    from: Ptr<f32>,
    offsets: &[isize],
    (across, is_run): (isize, bool),
    to: Rows,
    lanes: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for (row, &offset) in offsets.iter().enumerate() {
            let vector = match across {
                1 => simd.load_first(from.offset(offset), lanes),
                0 if lanes == S::LANES => simd.splat(from.offset(offset).read()),
                _ => simd.splat(0.0),
            };
            vector.store(to.at(row, 0));
        }
        if across == 1 || (across == 0 && lanes == S::LANES) {
            return;
        }
        if is_run {
            simd.transpose(Rows { start: from.offset(offsets[0]), stride: across }, to, lanes, offsets.len());
        } else {
            for lane in 0..lanes {
                for (row, &offset) in offsets.iter().enumerate() {
                    to.at(row, lane).write(from.offset(offset + lane as isize * across).read());
                }
            }
        }
    }
}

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
}

impl Treatment {
    /// The fastest for `vectors` of columns, if each row on the left lies in this many `runs` of adjacent elements.
    fn choose(shared: &Shared, depth: usize, runs: Option<usize>, vectors: usize) -> Self {
        match runs {
            Some(runs) if shared.rounds && vectors * depth > 32 * (runs + 1) + depth => Self::Rounded,
            Some(runs) if shared.pairs && paired::pays(depth, runs, vectors) => Self::Balanced,
            _ => Self::None,
        }
    }
}

/// Fills a panel of `float32` with some columns of a group's matrix.
pub(super) type Fill<'a> = dyn Fn(usize, Range<usize>, &mut [f32]) + Sync + 'a;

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
        let (simd, graph) = (lowering.simd, lowering.graph);
        lowering.shared.weights.get_or_prepare((graph[root].fingerprint, layout, group_rank, runs), || {
            let (tensor, layout) = (lowering.fold(root)?, layout.evaluate(&[]));
            let first = Ptr::of(tensor.bytes()).cast::<f32>().offset(layout.offset);
            let matrix = |group| Matrix::of(first, &layout, group_rank, group);
            let shape =
                [Axes::of(&layout, ..group_rank).count(), matrix(0).rows.count(), layout.shape[layout.shape.len() - 1]];
            let treatment = Treatment::choose(lowering.shared, shape[1], runs, shape[2].div_ceil(S::LANES));
            let packed = Self::new(lowering, shape, tensor.bytes(), treatment, &|group, columns, panel| {
                // SAFETY: the graph checked the view against the tensor, and the panel has room for all its rows.
                unsafe { matrix(group).pack(simd, 0..shape[1], columns, Ptr::of_mut(panel)) };
            });
            tensor.release();
            packed
        })
    }

    /// Packs `[groups, depth, columns]` numbers in parallel.
    ///
    /// Many `float32` files hold weights that were trained in 16 bits. Those are stored in 16 again, which loses
    /// nothing and halves the traffic from memory. The start of `sample` tells whether to try.
    pub fn new<S: Simd>(
        lowering: &Lowering<S>,
        shape: [usize; 3],
        sample: &[u8],
        treatment: Treatment,
        fill: &Fill,
    ) -> Result<Self> {
        let [groups, depth, columns] = shape;
        let sample: Vec<f32> =
            sample.as_chunks().0.iter().take(SAMPLE).map(|&bytes| f32::from_ne_bytes(bytes)).collect();
        let holds_sample = |&format: &Format| sample.len() == SAMPLE && store(&sample, format, &mut [0; 2 * SAMPLE]);
        let format = match treatment {
            Treatment::Rounded => Some(Format::Pairs),
            _ => [Format::BF16, Format::F16].into_iter().find(holds_sample),
        };
        for format in format.into_iter().chain([Format::F32]) {
            let rows = if format == Format::Pairs { depth.div_ceil(2) } else { depth };
            let pages =
                lowering.shared.slab.take(groups * rows * columns.next_multiple_of(S::LANES) * format.size())?;
            let mut packed = Self { pages, format, groups, depth, rows, columns, balance: None };
            let balance = (treatment == Treatment::Balanced)
                .then(|| Mutex::new(Balance::new(groups * columns.div_ceil(S::PANEL), depth)));
            if packed.fill(lowering, fill, balance.as_ref()) {
                packed.balance = balance.map(Mutex::into_inner);
                return Ok(packed);
            }
        }
        unreachable!("float32 holds every weight")
    }

    /// Whether the format held every number.
    fn fill<S: Simd>(&self, lowering: &Lowering<S>, fill: &Fill, balance: Option<&Mutex<Balance>>) -> bool {
        let (simd, team) = (lowering.simd, Team::gather(lowering.shared.threads));
        let (panels, exact) = (self.columns.div_ceil(S::PANEL), AtomicBool::new(true));
        team.share(self.groups * panels, self.pages.len(), &|tasks| {
            let mut staged = Vec::new();
            for task in tasks.take_while(|_| exact.load(Ordering::Relaxed)) {
                let (panel, column) = (self.panel::<S>(task / panels, task % panels), task % panels * S::PANEL);
                let (len, width) = (self.rows * panel.row_bytes::<S>(), panel.columns.next_multiple_of(S::LANES));
                staged.resize(self.depth * width, 0.0);
                fill(task / panels, column..column + panel.columns, &mut staged);
                if let Some(balance) = balance {
                    let scaled = Balance::scale_panel(simd, &mut staged, panel.columns);
                    balance.lock().record(task, scaled);
                }
                if self.format == Format::Pairs {
                    // SAFETY: weights are rounded only where the processor multiplies them so, and all rows are staged.
                    unsafe { Panel::of(Ptr::of_mut(&mut staged), panel.columns).rounded(simd, self.depth) };
                }
                self.pages.populate(self.offset::<S>(task / panels, task % panels), len);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                if !store(&staged, self.format, unsafe { std::slice::from_raw_parts_mut(panel.start.span(len), len) }) {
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

/// Writes `numbers` in `format`, and says whether all survived. Subnormal ones, which stall some processors and
/// add nothing to a sum of normal ones, become zero.
fn store(numbers: &[f32], format: Format, bytes: &mut [u8]) -> bool {
    fn convert<const N: usize>(numbers: &[f32], bytes: &mut [u8], narrow: impl Fn(f32) -> ([u8; N], bool)) -> bool {
        numbers.iter().zip(bytes.as_chunks_mut().0).fold(true, |exact, (&number, slot)| {
            let (stored, survived) = narrow(if number.abs() < f32::MIN_POSITIVE { 0.0 } else { number });
            *slot = stored;
            exact & survived
        })
    }
    match format {
        Format::F32 => convert(numbers, bytes, |x| (x.to_ne_bytes(), true)),
        Format::Pairs => {
            bytes.as_chunks_mut().0.iter_mut().zip(numbers).for_each(|(slot, pair)| *slot = pair.to_ne_bytes());
            true
        }
        Format::BF16 => convert(numbers, bytes, |x| {
            (bf16::from_bits((x.to_bits() >> 16) as u16).to_ne_bytes(), x.to_bits() as u16 == 0)
        }),
        Format::F16 => numbers.chunks(SAMPLE).zip(bytes.chunks_mut(2 * SAMPLE)).all(|(numbers, bytes)| {
            let (narrow, back) = (&mut [f16::ZERO; SAMPLE][..numbers.len()], &mut [0.0; SAMPLE][..numbers.len()]);
            narrow.convert_from_f32_slice(numbers);
            narrow.convert_to_f32_slice(back);
            bytes.as_chunks_mut().0.iter_mut().zip(&*narrow).for_each(|(slot, number)| *slot = number.to_ne_bytes());
            numbers.iter().zip(&*back).fold(true, |exact, (number, back)| exact & (number - back == 0.0))
        }),
    }
}
