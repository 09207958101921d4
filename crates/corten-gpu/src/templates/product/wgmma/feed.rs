//! How the copy engine brings an operand's tiles to shared memory.

use corten_ir::{Dim, Layout, Window, dims};

use super::{BAND, ROW_BYTES};
use crate::lang::Val;
use crate::lang::nvidia::{self, Barrier, TensorMap, Tile};
use crate::templates::position::{Digit, regroup};
use crate::templates::product::fragments::{LANES, PACKED_DEPTH, packed_row};
use crate::templates::product::{Product, Right};
use crate::templates::{Source, Stored};

pub struct Feed<'a> {
    task: &'a Product,
    kind: Kind<'a>,
    /// The rows or columns that one block fetches for a step, and how many blocks get them.
    len: usize,
    sharers: usize,
}

enum Kind<'a> {
    Packed(Stored),
    /// Matrices whose neighbours in memory are neighbours in depth, and the others.
    Deep(TensorMap<Dim>),
    Flat(TensorMap<Dim>),
    Patches {
        map: TensorMap<Dim>,
        image: &'a [Dim],
        output: &'a [Dim],
        window: &'a Window,
    },
}

/// Where a tile starts, as an address or as coordinates, and its offsets within a window.
pub struct Origin(Vec<Val>, Vec<Val>);

impl<'a> Feed<'a> {
    /// For tiles of `height` rows, if the copy engine can read the operand.
    pub fn left(task: &'a Product, height: usize) -> Option<Self> {
        let kind = match &task.a {
            Source::Patches { of, image, output, window, .. } if matches!(task.b, Right::Packed(_)) => {
                let (stored, layout) = of.as_strided(image)?;
                let map = tensor_map(task, stored, layout, height, corners(window, &image[image.len() - 1])?)?;
                Kind::Patches { map, image, output, window }
            }
            a => {
                let (stored, layout) = a.as_strided(&[&task.batch, &task.rows, &task.depth].map(Dim::clone))?;
                matrices(task, stored, layout, height)?
            }
        };
        Some(Self { task, kind, len: height, sharers: 1 })
    }

    /// For tiles of `width` columns, of which each of the `sharers` fetches a part for all.
    pub fn right(task: &'a Product, width: usize, sharers: usize) -> Option<Self> {
        let (len, shape) = (width / sharers, [&task.batch, &task.depth, &task.columns].map(Dim::clone));
        let kind = match &task.b {
            Right::Packed(weights) => Kind::Packed(*weights),
            Right::Source(b) => b
                .as_strided(&shape)
                .and_then(|(stored, layout)| matrices(task, stored, layout.permute(&[0, 2, 1]), len))?,
        };
        Some(Self { task, kind, len, sharers })
    }

    pub fn map(&self) -> Option<&TensorMap<Dim>> {
        match &self.kind {
            Kind::Packed(_) => None,
            Kind::Deep(map) | Kind::Flat(map) | Kind::Patches { map, .. } => Some(map),
        }
    }

    pub fn is_flat(&self) -> bool {
        matches!(self.kind, Kind::Flat(_))
    }

    /// What [`origin`](Self::origin) needs to know about the tiles from a row or column on, innermost first.
    pub fn line(&self, batch: Val, position: Val) -> Vec<Val> {
        let Kind::Patches { output, window, .. } = self.kind else {
            return [position]
                .into_iter()
                .chain(self.map().filter(|map| map.shape.len() == 3).map(|_| batch))
                .collect();
        };
        let (image, within) = position.div_rem(&output[1..output.len() - 1].iter().product::<Dim>());
        let at = regroup(&[Digit::new(within, &self.task.rows / &output[0])], &output[1..output.len() - 1]);
        let along = |axis: usize| at[axis].value * window.strides[axis] - &window.before[axis];
        (0..at.len()).rev().map(along).chain([image]).collect()
    }

    pub fn origin(&self, line: &[Val], step: Val) -> Origin {
        let depth = step * PACKED_DEPTH;
        let start = match self.kind {
            Kind::Packed(weights) => {
                vec![nvidia::global_address(weights.array(), packed_row(&self.task.columns, step, line[0]))]
            }
            Kind::Deep(_) => [&[depth], line].concat(),
            Kind::Flat(_) => [&[line[0], depth], &line[1..]].concat(),
            Kind::Patches { image, window, .. } => {
                let shape = [dims(&window.kernel), vec![image[image.len() - 1].clone()]].concat();
                let at = regroup(&[Digit::new(depth, &self.task.depth)], &shape);
                let taps = at.iter().zip(&window.dilations).map(|(tap, &dilation)| tap.value * dilation);
                return Origin([&[at[at.len() - 1].value], line].concat(), taps.rev().collect());
            }
        };
        Origin(start, Vec::new())
    }

    /// Starts to copy this block's part of a tile to the address `to`.
    pub fn load(&self, filled: Barrier, to: Val, Origin(start, taps): &Origin) {
        let Some(map) = self.map() else { return filled.load_bytes(to, start[0], self.len * ROW_BYTES, self.sharers) };
        for first in (0..self.len).step_by(map.rows) {
            let corner = [&[start[0] + first], &start[1..]].concat();
            filled.load_box(to + first * ROW_BYTES, map.address(), &corner, taps, self.sharers);
        }
    }

    /// The part from this `depth` on of the tile at `address`.
    pub fn tile(&self, address: Val, depth: usize) -> Tile {
        if self.is_flat() { Tile::Flat(address + depth * ROW_BYTES) } else { Tile::Deep(address + 2 * depth) }
    }
}

/// `layout` is that of `[batch, rows or columns, depth]`.
fn matrices<'a>(task: &Product, stored: Stored, layout: Layout, len: usize) -> Option<Kind<'a>> {
    let is_deep = layout.strides[2].is(1);
    let mut layout = if is_deep { layout } else { layout.permute(&[0, 2, 1]) };
    if layout.strides[0].is(0) {
        layout.shape.remove(0);
        layout.strides.remove(0);
    }
    match is_deep {
        true => tensor_map(task, stored, layout, len, Vec::new()).map(Kind::Deep),
        false if len.is_multiple_of(BAND) => tensor_map(task, stored, layout, BAND, Vec::new()).map(Kind::Flat),
        false => None,
    }
}

fn tensor_map(
    task: &Product,
    Stored { operand, dtype, .. }: Stored,
    Layout { mut shape, strides, offset }: Layout,
    rows: usize,
    window: Vec<(i32, i32, u32)>,
) -> Option<TensorMap<Dim>> {
    let last = shape.len() - 1;
    let is_dense = strides[last].is(1);
    // An axis of size one has no stride, but the descriptor wants one.
    let stride = |axis: usize| if shape[axis].is(1) { Dim::from(LANES) } else { strides[axis].clone() };
    let strides: Vec<Dim> = (0..last).rev().map(stride).collect();
    let is_aligned = strides.iter().chain([&offset]).all(|step| step.known_factor().is_multiple_of(LANES as u64));
    shape.reverse();
    (is_dense && is_aligned && Some(dtype) == task.half).then_some(TensorMap {
        operand,
        offset,
        shape,
        strides,
        rows,
        window,
    })
}

fn corners(window: &Window, channels: &Dim) -> Option<Vec<(i32, i32, u32)>> {
    let reach = *[1 << 15, 1 << 7, 1 << 4].get(window.kernel.len() - 1)?;
    let is_one_tap = window.kernel.iter().all(|&taps| taps == 1);
    let corner = |axis: usize| {
        let (before, after, span) =
            (window.before[axis].as_fixed()?, window.after[axis].as_fixed()?, window.span(axis) as i64);
        let fits = before < reach && after < span && span < reach && window.strides[axis] <= 8;
        fits.then_some((-before as i32, (after + 1 - span) as i32, window.strides[axis] as u32))
    };
    let fills_tiles = is_one_tap || channels.known_factor().is_multiple_of(PACKED_DEPTH as u64);
    (0..window.kernel.len()).rev().map(corner).collect::<Option<_>>().filter(|_| fills_tiles)
}
