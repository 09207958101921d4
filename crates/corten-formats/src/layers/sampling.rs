//! Reading an image at positions that are themselves data.

use corten_ir::{Binary, DType, Dim, Formula, Graph, Math, Result, Unary, Value, bail, ensure};

use super::indexing::coordinates;
use super::shapes::pick;

#[derive(Clone, Copy, PartialEq)]
pub enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// What lies beyond the image.
#[derive(Clone, Copy, PartialEq)]
pub enum Beyond {
    Zeros,
    Border,
    /// The image mirrored this far outside its border pixels.
    Mirror(f64),
}

/// Pixels along one axis, as whole numbers in a float type, and their weights.
pub type Taps = Vec<(Value, Value)>;

impl Beyond {
    /// By PyTorch's name for it, which other formats have taken over. See [`grid_sample`] for `corners`.
    pub fn named(padding_mode: &str, corners: bool) -> Result<Self> {
        Ok(match padding_mode {
            "zeros" => Self::Zeros,
            "border" => Self::Border,
            "reflection" => Self::Mirror(if corners { 0.0 } else { 0.5 }),
            other => bail!(Model, "there is no padding_mode {other:?}"),
        })
    }

    /// `position` moved into an axis of `size`, unless it is zeros that lie beyond.
    pub fn fold(self, position: Value, size: &Dim) -> Formula {
        match self {
            Self::Zeros => position.into(),
            Self::Border => position.at_least(0.0).at_most(size - 1),
            Self::Mirror(margin) => {
                let span = Formula::from(size - 1) + 2.0 * margin;
                let phase =
                    (position + margin).apply(Unary::Abs).combine(Binary::Rem, (span.clone() * 2.0).at_least(1.0));
                (span.clone() - (phase - span).apply(Unary::Abs) - margin).at_least(-margin)
            }
        }
    }
}

/// The pixels around `position` on an axis of `size`.
pub fn taps(graph: &mut Graph, position: Value, size: &Dim, mode: Interpolation, beyond: Beyond) -> Result<Taps> {
    const A: f64 = -0.75;
    let (base, offsets) = match mode {
        Interpolation::Nearest => (graph.unary(Unary::Round, position)?, 0..=0),
        Interpolation::Linear => (graph.unary(Unary::Floor, position)?, 0..=1),
        Interpolation::Cubic => (graph.unary(Unary::Floor, position)?, -1..=2),
    };
    let tap = |offset: i64| {
        let pixel = graph.compute(base + offset)?;
        // Far from the image, neighbouring pixels are the same float. Their weights must still add up to one.
        let d = graph.compute((position - base - offset).apply(Unary::Abs))?;
        let weight = match (mode, offset) {
            (Interpolation::Nearest, _) => 1.0.into(),
            (Interpolation::Linear, _) => 1.0 - d,
            (Interpolation::Cubic, 0 | 1) => (d * (A + 2.0) - (A + 3.0)) * d * d + 1.0,
            (Interpolation::Cubic, _) => (((d - 5.0) * d + 8.0) * d - 4.0) * A,
        };
        let pixel = graph.compute(beyond.fold(pixel, size))?;
        let inside = graph.compute(pixel.above(-1.0) & pixel.below(size))?;
        let zero = graph.scalar(graph.dtype(pixel), 0.0)?;
        Ok((graph.compute(inside.pick(pixel, zero))?, graph.compute(inside.pick(weight, zero))?))
    };
    offsets.map(tap).collect()
}

/// Each combination of one tap per axis, as weighted pixels `[.., channels]`. Their sum is the sample.
///
/// `image` is `[batch, space.., channels]`. `batch` says which image each sample reads, and broadcasts with the taps.
pub fn weighted_pixels(graph: &mut Graph, image: Value, batch: Value, axes: &[Taps]) -> Result<Vec<Value>> {
    let (shape, dtype) = (graph.shape(image).to_vec(), graph.dtype(image));
    let (pixels, channels) = shape.split_at(shape.len() - 1);
    let table = graph.reshape(image, &[pixels.iter().product(), channels[0].clone()])?;
    let mut corners = vec![(batch, Formula::from(1.0))];
    for (taps, size) in axes.iter().zip(&shape[1..]) {
        let extended = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
        let extend = |((row, weight), &(pixel, factor)): (&(Value, Formula), &(Value, Value))| {
            Ok((graph.compute(*row * size + pixel.to(DType::I64))?, weight.clone() * factor))
        };
        corners = extended.map(extend).collect::<Result<_>>()?;
    }
    let weigh = |(row, weight): (Value, Formula)| {
        let (pixel, weight) = (graph.gather(table, row, 0)?, graph.compute(weight)?);
        let weight = graph.unsqueeze(weight, graph.rank(weight))?;
        graph.compute(pixel * weight.to(dtype))
    };
    corners.into_iter().map(weigh).collect()
}

/// `image` at `positions`, which has one tensor `[batch, ..]` of pixel coordinates for each spatial axis.
pub fn sample(
    graph: &mut Graph,
    image: Value,
    positions: &[Value],
    mode: Interpolation,
    beyond: Beyond,
) -> Result<Value> {
    let (shape, space) = (graph.shape(positions[0]).to_vec(), graph.shape(image)[1..].to_vec());
    let axes = positions.iter().zip(&space).map(|(&position, size)| taps(graph, position, size, mode, beyond));
    let (axes, batch) = (axes.collect::<Result<Vec<_>>>()?, coordinates(graph, &shape, 0)?);
    let pixels = weighted_pixels(graph, image, batch, &axes)?;
    pixels[1..].iter().try_fold(pixels[0], |sum, &pixel| graph.compute(sum + pixel))
}

/// `image` at `grid [batch, .., axes]`, whose coordinates run from -1 to 1 and start with the last axis.
///
/// With `corners`, those two are the middles of the border pixels; otherwise their outer edges.
pub fn grid_sample(
    graph: &mut Graph,
    [image, grid]: [Value; 2],
    mode: Interpolation,
    beyond: Beyond,
    corners: bool,
) -> Result<Value> {
    let (shape, rank) = (graph.shape(image).to_vec(), graph.rank(image));
    let fits = rank > 2 && graph.rank(grid) == rank && graph.guards.equal(&graph.shape(grid)[rank - 1], rank - 2);
    ensure!(fits, Model, "the grid {:?} does not fit the input", graph.shape(grid));
    let mut positions = Vec::new();
    for (axis, size) in shape[1..rank - 1].iter().enumerate() {
        let shifted = pick(graph, grid, rank - 1, rank - 3 - axis)?.to(graph.dtype(grid).accumulator()) + 1.0;
        positions.push(graph.compute(if corners {
            shifted / 2.0 * (size - 1)
        } else {
            (shifted * size - 1.0) / 2.0
        })?);
    }
    sample(graph, image, &positions, mode, beyond)
}
