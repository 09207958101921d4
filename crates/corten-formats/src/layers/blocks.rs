//! Moves blocks of pixels between an image's space and its channels or its batch.

use corten_ir::{Dim, Graph, PadMode, Result, Scalar, Value, ensure};

use super::shapes::{join_axes, rearrange, sizes, split_axis};

fn block(size: i64) -> Result<Dim> {
    ensure!(size > 0, Model, "a block cannot have size {size}");
    Ok(size.into())
}

pub fn depth_to_space(graph: &mut Graph, x: Value, [down, across]: [i64; 2]) -> Result<Value> {
    let ([batch, height, width, channels], down, across) = (sizes(graph, x)?, block(down)?, block(across)?);
    let depth = channels / (&down * &across);
    let joined = [batch.clone(), &height * &down, &width * &across, depth.clone()];
    rearrange(graph, x, &[batch, height, width, down, across, depth], &[0, 1, 3, 2, 4, 5], &joined)
}

pub fn space_to_depth(graph: &mut Graph, x: Value, side: i64) -> Result<Value> {
    let ([batch, height, width, channels], block) = (sizes(graph, x)?, block(side)?);
    let (height, width) = (height / &block, width / &block);
    let joined = [batch.clone(), height.clone(), width.clone(), &channels * &block * &block];
    rearrange(graph, x, &[batch, height, block.clone(), width, block, channels], &[0, 1, 3, 2, 4, 5], &joined)
}

/// The amounts before and after every axis, from those of the axes that have `blocks`.
fn around(graph: &Graph, x: Value, blocks: &[Dim], [before, after]: [Vec<Dim>; 2]) -> Result<[Vec<Dim>; 2]> {
    let rank = graph.rank(x);
    blocks.iter().try_for_each(|size| block(graph.guards.pin(size)).map(drop))?;
    ensure!(blocks.len() < rank && before.len() == blocks.len(), Model, "blocks {blocks:?} do not fit rank {rank}");
    Ok([before, after].map(|space| [vec![Dim::ZERO], space, vec![Dim::ZERO; rank - 1 - blocks.len()]].concat()))
}

pub fn space_to_batch(graph: &mut Graph, x: Value, blocks: &[Dim], padding: [Vec<Dim>; 2], fill: i64) -> Result<Value> {
    let [before, after] = around(graph, x, blocks, padding)?;
    let padded = graph.pad(x, &before, &after, PadMode::Constant(Scalar::from(fill).cast(graph.dtype(x))))?;
    blocks.iter().enumerate().rev().try_fold(padded, |x, (axis, block)| {
        let split = split_axis(graph, x, axis + 1, &graph.shape(x)[axis + 1] / block)?;
        graph.move_axis(split, axis + 2, 0).and_then(|x| join_axes(graph, x, 0))
    })
}

pub fn batch_to_space(graph: &mut Graph, x: Value, blocks: &[Dim], crops: [Vec<Dim>; 2]) -> Result<Value> {
    let crops = around(graph, x, blocks, crops)?;
    let spread = blocks.iter().enumerate().try_fold(x, |x, (axis, block)| {
        let split = split_axis(graph, x, 0, block)?;
        graph.move_axis(split, 0, axis + 2).and_then(|x| join_axes(graph, x, axis + 1))
    })?;
    let [before, after] = crops.map(|crops| Vec::from_iter(crops.into_iter().map(|crop| crop * -1)));
    graph.pad(spread, &before, &after, PadMode::Edge)
}
