//! Packs 8-bit weights for the dot product, four steps of depth to each lane.

use std::hash::Hash;
use std::sync::Arc;

use corten_ir::{Result, Strided, Value};

use super::flip;
use crate::axes::Axes;
use crate::lowering::Lowering;
use crate::pages::Pages;
use crate::pool::Team;
use crate::ptr::Ptr;
use crate::simd::integers::{Integers, with_integers};
use crate::simd::{MOST_LANES, Simd};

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
        let rows = (0..depth.count()).map(|row| layout.offset + depth.offset(row)).collect();
        let matrix = Matrix { bytes: tensor.bytes(), flip, rows, across: layout.strides[depth_rank], zero_points };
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

    /// Each group's columns as panels of `[depth / 4, columns, 4]`, one after the other, with whole vectors of columns.
    pub fn panels<S: Simd>(&self, lowering: &Lowering<S>, groups: usize) -> Result<Packed> {
        let set = super::set_of(lowering);
        let (each, depth) = (self.columns() / groups, self.rows.len().next_multiple_of(set.run()));
        let (panels, padded) = (each.div_ceil(set.panel()), each.next_multiple_of(set.lanes()));
        let pages = lowering.shared.slab.take(groups * padded * depth)?;
        let mut totals = vec![0; self.columns() + MOST_LANES];
        let (all_totals, bytes) = (Ptr::of_mut(&mut totals), self.bytes);
        let is_run = self.rows.windows(2).all(|pair| pair[1] == pair[0] + 1);
        Team::gather(lowering.shared.threads).share(groups * panels, pages.len(), &|tasks| {
            let mut taps = vec![0; depth];
            for (group, first) in tasks.map(|task| (task / panels, task % panels * set.panel())) {
                let (width, count) = (set.panel().min(padded - first), set.panel().min(each - first));
                let start = pages.start::<u8>().add((group * padded + first) * depth);
                pages.populate((group * padded + first) * depth, width * depth);
                // SAFETY: the panel lies inside the pages, and is this task's alone.
                let panel = unsafe { std::slice::from_raw_parts_mut(start.span(width * depth), width * depth) };
                for (index, column) in (group * each + first..).take(count).enumerate() {
                    let own = &mut taps[..self.rows.len()];
                    let start = |row: isize| (row + column as isize * self.across) as usize;
                    match is_run {
                        true => own.copy_from_slice(&bytes[start(self.rows[0])..][..self.rows.len()]),
                        false => own.iter_mut().zip(&self.rows).for_each(|(tap, &row)| *tap = bytes[start(row)]),
                    }
                    own.iter_mut().for_each(|tap| *tap ^= self.flip);
                    let sum: i32 = own.iter().map(|&tap| i32::from(tap as i8)).sum();
                    let slots = panel.as_chunks_mut::<4>().0[index..].chunks_mut(width);
                    slots.zip(taps.as_chunks().0).for_each(|(slots, quad)| slots[0] = *quad);
                    // SAFETY: the column is this task's alone.
                    unsafe { all_totals.add(column).write(sum - self.rows.len() as i32 * self.zero_points[column]) };
                }
                with_integers!(set, |ints| ints.arrange_weights(panel, width));
            }
        });
        let shifts = self.zero_points.iter().map(|zero_point| -zero_point).chain([0; MOST_LANES]);
        Ok(Packed { pages, totals, shifts: self.zero_points.iter().any(|&zero| zero != 0).then(|| shifts.collect()) })
    }
}
