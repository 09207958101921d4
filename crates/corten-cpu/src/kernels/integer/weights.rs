//! Packs 8-bit weights for the dot product, four steps of depth to each lane.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use corten_ir::{Result, Strided, Value};

use super::flip;
use crate::axes::Axes;
use crate::kernels::pack;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;
use crate::simd::integers::{Integers, with_integers};
use crate::simd::{MOST_LANES, Simd};

const BLOCK: usize = 64;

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
    /// Whether they follow each other byte by byte.
    is_run: bool,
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
        let is_run = rows.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let matrix =
            Matrix { bytes: tensor.bytes(), flip, rows, is_run, across: layout.strides[depth_rank], zero_points };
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

    /// Writes some columns' weights as rows of signed bytes, `pitch` apart.
    fn copy_columns(&self, columns: Range<usize>, to: &mut [u8], pitch: usize) {
        let (depth, start) =
            (self.rows.len(), |row: isize, column: usize| (row + column as isize * self.across) as usize);
        if self.is_run {
            for (column, own) in columns.zip(to.chunks_mut(pitch)) {
                let stored = &self.bytes[start(self.rows[0], column)..][..depth];
                own.iter_mut().zip(stored).for_each(|(weight, byte)| *weight = byte ^ self.flip);
            }
            return;
        }
        // In blocks, so that the lines that one column reads are still near for the next.
        for (block, rows) in self.rows.chunks(BLOCK).enumerate() {
            rows.iter().for_each(|&row| Ptr::of(self.bytes).add(start(row, columns.end)).prefetch());
            for (column, own) in columns.clone().zip(to.chunks_mut(pitch)) {
                let weights = own[block * BLOCK..].iter_mut().zip(rows);
                weights.for_each(|(weight, &row)| *weight = self.bytes[start(row, column)] ^ self.flip);
            }
        }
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
            let mut staged = vec![0; set.panel().min(each) * depth];
            for (group, first) in tasks.map(|task| (task / panels, task % panels * set.panel())) {
                let (width, count) = (set.panel().min(padded - first), set.panel().min(each - first));
                let (columns, offset) =
                    (group * each + first..group * each + first + count, (group * padded + first) * depth);
                self.copy_columns(columns.clone(), &mut staged, depth);
                for (column, own) in columns.zip(staged.chunks_mut(depth)) {
                    let sum: i32 = own[..steps].iter().map(|&weight| i32::from(weight.cast_signed())).sum();
                    // SAFETY: the column is this task's alone.
                    unsafe { all_totals.add(column).write(sum - steps as i32 * self.zero_points[column]) };
                    for step in (0..steps).rev().take_while(|_| size == 2) {
                        let wide = i16::from(own[step].cast_signed());
                        own.as_chunks_mut().0[step] = wide.to_ne_bytes();
                    }
                }
                pages.populate(offset, width * depth);
                // Four bytes move as one float.
                let rows = Axes { shape: &[depth / 4], strides: &[1] };
                let quads = pack::Matrix { start: Ptr::of(&staged).cast(), rows, across: depth as isize / 4 };
                let start = pages.start::<u8>().add(offset);
                // SAFETY: the columns are staged, and their panel lies inside the pages and is this task's alone.
                unsafe {
                    quads.pack(simd, 0..depth / 4, 0..count, start.cast());
                    let panel = std::slice::from_raw_parts_mut(start.span(width * depth), width * depth);
                    if size == 1 {
                        with_integers!(set, |ints| ints.arrange_weights(panel, width));
                    }
                }
            }
        });
        let shifts = self.zero_points.iter().map(|zero_point| -zero_point).chain([0; MOST_LANES]);
        Ok(Packed { pages, totals, shifts: self.zero_points.iter().any(|&zero| zero != 0).then(|| shifts.collect()) })
    }
}
