//! How the copy engine brings an operand's tiles to shared memory.

use corten_ir::{Dim, Layout, Window, dims};

use super::{BAND, ROW_BYTES};
use crate::lang::nvidia::{self, Barrier, TensorMap, Tile};
use crate::lang::{Val, when};
use crate::templates::position::{Digit, regroup};
use crate::templates::product::fragments::{LANES, PACKED_DEPTH, packed_row};
use crate::templates::product::{Product, Right};
use crate::templates::{Source, Stored};

pub struct Feed<'a> {
    task: &'a Product,
    kind: Kind<'a>,
    /// If it brings one part of a concatenation: where along the depth that starts, and how deep it is.
    part: Option<[Dim; 2]>,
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
        window: Window,
    },
}

pub struct Origin {
    /// Where a tile starts, as an address or as coordinates.
    start: Vec<Val>,
    /// Its offsets within a window.
    taps: Vec<Val>,
    /// Otherwise it lies in another feed's part.
    is_own: Val,
}

impl<'a> Feed<'a> {
    /// For tiles of `height` rows: one for each part of the operand, if the copy engine can read them all.
    pub fn left(task: &'a Product, height: usize) -> Option<Vec<Self>> {
        let feed = |source, depth: &Dim, part| {
            Some(Self { task, kind: rows(task, source, depth, height)?, part, len: height, sharers: 1 })
        };
        let Source::Concat { parts, .. } = &task.a else { return Some(vec![feed(&task.a, &task.depth, None)?]) };
        let of_part = |(number, (depth, source)): (usize, &'a (Dim, Source))| {
            let start = parts[..number].iter().map(|(depth, _)| depth).sum();
            let is_whole = depth.known_factor().is_multiple_of(PACKED_DEPTH as u64);
            feed(source, depth, Some([start, depth.clone()])).filter(|feed| is_whole && !feed.is_flat())
        };
        parts.iter().enumerate().map(of_part).collect()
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
        Some(Self { task, kind, part: None, len, sharers })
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
        let Kind::Patches { output, window, .. } = &self.kind else {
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
        let (depth, is_own) = match &self.part {
            Some([start, len]) => (step * PACKED_DEPTH - start, (step * PACKED_DEPTH - start).below(len)),
            None => (step * PACKED_DEPTH, Val::TRUE),
        };
        let mut taps = Vec::new();
        let start = match &self.kind {
            Kind::Packed(weights) => {
                vec![nvidia::global_address(weights.array(), packed_row(&self.task.columns, step, line[0]))]
            }
            Kind::Deep(_) => [&[depth], line].concat(),
            Kind::Flat(_) => [&[line[0], depth], &line[1..]].concat(),
            Kind::Patches { image, window, .. } => {
                let shape = [dims(&window.kernel), vec![image[image.len() - 1].clone()]].concat();
                let at = regroup(&[Digit::new(depth, shape.iter().product::<Dim>())], &shape);
                taps.extend(at.iter().zip(&window.dilations).map(|(tap, &dilation)| tap.value * dilation).rev());
                [&[at[at.len() - 1].value], line].concat()
            }
        };
        Origin { start, taps, is_own }
    }

    /// Starts to copy this block's part of a tile to the address `to`.
    pub fn load(&self, filled: Barrier, to: Val, Origin { start, taps, is_own }: &Origin) {
        let Some(map) = self.map() else { return filled.load_bytes(to, start[0], self.len * ROW_BYTES, self.sharers) };
        when(*is_own, || {
            for first in (0..self.len).step_by(map.rows) {
                let corner = [&[start[0] + first], &start[1..]].concat();
                filled.load_box(to + first * ROW_BYTES, map.address(), &corner, taps, self.sharers);
            }
        });
    }

    /// The part from this `depth` on of the tile at `address`.
    pub fn tile(&self, address: Val, depth: usize) -> Tile {
        if self.is_flat() { Tile::Flat(address + depth * ROW_BYTES) } else { Tile::Deep(address + 2 * depth) }
    }
}

/// For `height` rows at a time of a left operand, or of a part of it that has this `depth`.
fn rows<'a>(task: &Product, source: &'a Source, depth: &Dim, height: usize) -> Option<Kind<'a>> {
    let patches = |of: &Source, image: &'a [Dim], output, window: Window| {
        let (stored, layout) = of.as_strided(image).filter(|_| matches!(task.b, Right::Packed(_)))?;
        let map = tensor_map(task, stored, layout, height, corners(&window, &image[image.len() - 1])?)?;
        Some(Kind::Patches { map, image, output, window })
    };
    match (source, source.as_strided(&[&task.batch, &task.rows, depth].map(Dim::clone))) {
        (_, Some((stored, layout))) => matrices(task, stored, layout, height),
        (Source::Patches { of, image, output, window, .. }, _) => patches(of, image, output, window.clone()),
        // Rows that no one stride reaches are the pixels of an image.
        (Source::View { layout: Layout { shape, .. }, .. }, _) if shape.len() > 2 && shape.last() == Some(depth) => {
            patches(source, shape, shape, Window::new(&vec![1; shape.len() - 2]))
        }
        _ => None,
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
