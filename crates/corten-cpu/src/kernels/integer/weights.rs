//! Packs 8-bit weights for the dot product, four steps of depth to each lane.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Result, Strided, Value};

use super::flip;
use crate::axes::Axes;
use crate::kernels::pack;
use crate::kernels::tile::WIDEST_PANEL;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::{Integers, with_integers};
use crate::simd::{MOST_LANES, Simd};

/// Rows of a matrix are too far apart for the processor to foresee, so they are asked for this many early.
const AHEAD: usize = 16;

/// One step of a panel's weights.
pub(super) type Row = [i8; WIDEST_PANEL];

pub(super) struct Packed {
    pub pages: Pages,
    /// For each column, the sum of its weights less their zero point. A register may be read from any of them.
    pub totals: Vec<i32>,
    /// For each column, what must still be added to each of its packed weights, unless that is zero for all.
    pub shifts: Option<Vec<i32>>,
}

/// A product's weights as a matrix of signed bytes.
pub(super) struct Matrix<'a> {
    bytes: &'a [u8],
    flip: u8,
    /// Where each row starts.
    rows: Vec<isize>,
    /// Whether each column's bytes are adjacent, in any order.
    has_column_runs: bool,
    across: isize,
    zero_points: Vec<i32>,
}

/// Packs the weights of an integer product, once for all plans. Their rows lie along `depth_rank` axes.
pub(super) fn prepare<S: Simd, T: Send + Sync + 'static>(
    lowering: &Lowering<S>,
    product: Value,
    depth_rank: usize,
    key: impl Hash,
    pack: impl FnOnce(&Matrix) -> Result<T>,
) -> Result<Arc<T>> {
    let graph = lowering.graph;
    let parts = [1, 3].map(|number| {
        let (root, layout) = graph.viewed(graph[product].inputs[number]);
        let (layout, first) = (layout.evaluate(graph.call_symbols()), layout.rank() - 1 - depth_rank);
        (root, Strided { shape: layout.shape[first..].to_vec(), strides: layout.strides[first..].to_vec(), ..layout })
    });
    let identity = parts
        .each_ref()
        .map(|(root, layout)| (graph[*root].fingerprint, &layout.shape, &layout.strides, layout.offset));
    lowering.shared.weights.get_or_prepare((identity, key), || {
        let [(codes, layout), (zeros, along)] = &parts;
        let (tensor, zeros, depth) = (graph.fold(*codes)?, graph.fold(*zeros)?, Axes::of(layout, ..depth_rank));
        let flip = flip(tensor.dtype()) ^ 0x80;
        let zero_point = |column: usize| i32::from((zeros.bytes()[along.position(column) as usize] ^ flip) as i8);
        let zero_points = (0..layout.shape[depth_rank]).map(zero_point).collect();
        let rows: Vec<isize> = (0..depth.count()).map(|row| layout.offset + depth.offset(row)).collect();
        let (bytes, across) = (tensor.bytes(), layout.strides[depth_rank]);
        let matrix = Matrix { bytes, flip, rows, has_column_runs: depth.fills_a_run(), across, zero_points };
        pack(&matrix).inspect(|_| tensor.release())
    })
}

impl Matrix<'_> {
    pub fn columns(&self) -> usize {
        self.zero_points.len()
    }

    /// A weight less its zero point.
    #[inline]
    pub fn centered(&self, row: usize, column: usize) -> i32 {
        let byte = self.bytes[(self.rows[row] + column as isize * self.across) as usize];
        i32::from((byte ^ self.flip) as i8) - self.zero_points[column]
    }

    pub fn zero_points(&self) -> &[i32] {
        &self.zero_points
    }

    /// Writes some `columns`, no more than a panel's width, to the start of each of `rows` as signed bytes.
    pub fn read<S: Simd>(&self, simd: S, columns: Range<usize>, rows: &mut [Row], spare: &mut Vec<f32>) {
        let start = |row: isize, column: usize| (row + column as isize * self.across) as usize;
        let (depth, count, flip) = (self.rows.len(), columns.len(), self.flip);
        if self.across == 1 {
            for (number, (row, &first)) in rows.iter_mut().zip(&self.rows).enumerate() {
                let later = self.rows[(number + AHEAD).min(depth - 1)];
                Ptr::of(self.bytes).add(start(later, columns.end - 1)).prefetch();
                let stored = &self.bytes[start(first, columns.start)..][..count];
                row.iter_mut().zip(stored).for_each(|(weight, byte)| *weight = (byte ^ flip).cast_signed());
            }
            return;
        }
        // Four bytes are transposed as one float.
        let (quads, width) = (depth.div_ceil(4), count.next_multiple_of(S::LANES));
        let (runs, transposed) = pack::room(spare, 2 * quads * width).split_at_mut(quads * width);
        for (column, run) in columns.zip(bytemuck::cast_slice_mut::<_, u8>(runs).chunks_mut(4 * quads)) {
            if self.has_column_runs {
                run[..depth].copy_from_slice(&self.bytes[start(self.rows[0], column)..][..depth]);
            } else {
                run.iter_mut().zip(&self.rows).for_each(|(byte, &row)| *byte = self.bytes[start(row, column)]);
            }
        }
        let (from, to) = (Rows::dense(Ptr::of(runs), quads), Rows::dense(Ptr::of_mut(transposed), width));
        // SAFETY: both halves of the spare memory hold that many quads of whole vectors of columns.
        unsafe { pack::transpose_runs(simd, from, to, [count, quads]) };
        let transposed: &[u32] = bytemuck::cast_slice(transposed);
        simd.enter(
            #[inline(always)]
            || {
                for (number, (row, &first)) in rows.iter_mut().zip(&self.rows).enumerate() {
                    let at = if self.has_column_runs { (first - self.rows[0]) as usize } else { number };
                    let own = &transposed[at / 4 * width..][..width];
                    for (weight, quad) in row.iter_mut().zip(own) {
                        *weight = ((quad.to_le() >> (at % 4 * 8)) as u8 ^ flip).cast_signed();
                    }
                }
            },
        );
    }

    /// Each group's columns as panels of `[depth / 4, columns, 4]`, one after the other, with whole vectors of columns.
    ///
    /// The depth counts bytes, of which each weight is given `size`.
    pub fn panels<S: Simd>(&self, lowering: &Lowering<S>, groups: usize, size: usize) -> Result<Packed> {
        let (simd, set, steps) = (lowering.simd, super::set_of(lowering), self.rows.len());
        let (each, depth) = (self.columns() / groups, (steps * size).next_multiple_of(set.run()));
        let (panels, padded) = (each.div_ceil(set.panel()), each.next_multiple_of(set.lanes()));
        let pages = lowering.shared.slab.take(groups * padded * depth)?;
        let mut totals = vec![0; self.columns() + MOST_LANES];
        let all_totals = Ptr::of_mut(&mut totals);
        Team::gather(lowering.shared.threads).share(groups * panels, pages.len(), &|tasks| {
            // The rows after the last stay zero.
            let (mut rows, mut spare) = (vec![[0; WIDEST_PANEL]; depth / size], Vec::new());
            for (group, first) in tasks.map(|task| (task / panels, task % panels * set.panel())) {
                let (width, count) = (set.panel().min(padded - first), set.panel().min(each - first));
                let (columns, offset) =
                    (group * each + first..group * each + first + count, (group * padded + first) * depth);
                self.read(simd, columns.clone(), &mut rows, &mut spare);
                pages.populate(offset, width * depth);
                let start = pages.start::<u8>().add(offset);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                let panel = unsafe { std::slice::from_raw_parts_mut(start.span(width * depth), width * depth) };
                for (column, sum) in columns.zip(interleave(simd, &rows, size, count, panel)) {
                    // SAFETY: the column is this task's alone.
                    unsafe { all_totals.add(column).write(sum - steps as i32 * self.zero_points[column]) };
                }
                if size == 1 {
                    with_integers!(set, |ints| ints.arrange_weights(panel, width));
                }
            }
        });
        let shifts = self.zero_points.iter().map(|zero_point| -zero_point).chain([0; MOST_LANES]);
        Ok(Packed { pages, totals, shifts: self.zero_points.iter().any(|&zero| zero != 0).then(|| shifts.collect()) })
    }
}

/// Fills a panel whose lanes hold four `rows` of one byte each, or two of `size` two. Returns each column's sum.
fn interleave<S: Simd>(simd: S, rows: &[Row], size: usize, count: usize, panel: &mut [u8]) -> [i32; WIDEST_PANEL] {
    let width = panel.len() / (rows.len() * size);
    simd.enter(
        #[inline(always)]
        || {
            let (mut sums, mut lanes) = ([0; WIDEST_PANEL], [0u32; WIDEST_PANEL]);
            for (rows, stored) in rows.chunks(4 / size).zip(panel.chunks_mut(4 * width)) {
                lanes.fill(0);
                for (position, row) in rows.iter().enumerate() {
                    let (mask, shift) = (u32::MAX >> (32 - 8 * size), 8 * size * position);
                    for ((lane, sum), &weight) in lanes.iter_mut().zip(&mut sums).zip(row) {
                        *lane |= (i32::from(weight).cast_unsigned() & mask) << shift;
                        *sum += i32::from(weight);
                    }
                }
                stored[..4 * count].copy_from_slice(bytemuck::cast_slice(&lanes[..count]));
            }
            sums
        },
    )
}
