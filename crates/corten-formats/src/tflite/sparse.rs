//! Sparse tensors, which are made dense as they are read.

use corten_ir::{DType, Result, Strided, Tensor, error, limits};

use crate::flatbuffer::Table;

/// A sparse tensor is a tree with one level for each axis, and one more for each axis that is cut into blocks.
pub struct Sparsity {
    /// The axis that each level walks.
    pub order: Vec<usize>,
    pub blocked: Vec<usize>,
    pub levels: Vec<Level>,
}

/// Lists either all positions of its axis, or some for each node of the level above.
pub struct Level {
    pub is_dense: bool,
    pub size: usize,
    pub segments: Vec<usize>,
    pub listed: Vec<usize>,
}

/// A vector of indices, of the width that the field before it names.
fn indices(level: &Table, field: usize) -> Result<Vec<usize>> {
    let Some(vector) = level.table(field)? else { return Ok(Vec::new()) };
    Ok(match level.number::<u8>(field - 1)? {
        1 => vector.numbers::<u32>(0)?.into_iter().map(|index| index as usize).collect(),
        2 => vector.numbers::<u16>(0)?.into_iter().map(usize::from).collect(),
        _ => vector.numbers::<u8>(0)?.into_iter().map(usize::from).collect(),
    })
}

pub fn sparsity(table: &Table) -> Result<Sparsity> {
    let axes = |field| table.numbers::<u32>(field).map(|axes| axes.into_iter().map(|axis| axis as usize).collect());
    let level = |level: &Table| {
        let (is_dense, size) = (level.number::<u8>(0)? == 0, level.number::<u32>(1)? as usize);
        Ok(Level { is_dense, size, segments: indices(level, 3)?, listed: indices(level, 5)? })
    };
    Ok(Sparsity {
        order: axes(0)?,
        blocked: axes(1)?,
        levels: table.tables(2)?.iter().map(level).collect::<Result<_>>()?,
    })
}

pub fn densify(
    Sparsity { order, blocked, levels }: &Sparsity,
    dtype: DType,
    shape: &[usize],
    values: &[u8],
) -> Result<Tensor> {
    limits::UNPACKED_BYTES.check(Tensor::byte_len(dtype, shape)?)?;
    limits::RANK.check(levels.len().max(blocked.len()) / 2)?;
    let (count, size) = (shape.iter().product::<usize>(), dtype.size());
    // Each node of a level has a value, or a segment of some level below.
    let most = levels.iter().map(|level| level.segments.len()).fold(values.len() / size, usize::max);
    let damaged = || error!(Model, "its sparse form is damaged");
    let mut strides: Vec<usize> = Strided::dense(shape).strides.into_iter().map(isize::unsigned_abs).collect();
    for (number, &axis) in blocked.iter().enumerate() {
        let level = order.iter().zip(levels).find(|(walked, _)| **walked == shape.len() + number);
        let block = level.ok_or_else(damaged)?.1.size;
        strides.push(*strides.get(axis).ok_or_else(damaged)?);
        strides[axis] = strides[axis].saturating_mul(block);
    }
    let mut positions = vec![0usize];
    for (&axis, &Level { is_dense, size, ref segments, ref listed }) in order.iter().zip(levels) {
        let stride = *strides.get(axis).ok_or_else(damaged)?;
        let mut children = Vec::new();
        for (node, &start) in positions.iter().enumerate() {
            let child = |index: usize| start.saturating_add(index.saturating_mul(stride));
            match segments.get(node..node + 2).and_then(|ends| listed.get(ends[0]..ends[1])) {
                _ if is_dense && size <= most - children.len() => children.extend((0..size).map(child)),
                Some(own) if !is_dense && own.len() <= most - children.len() => {
                    children.extend(own.iter().copied().map(child))
                }
                _ => return Err(damaged()),
            }
        }
        positions = children;
    }
    if values.len() < positions.len() * size || positions.iter().any(|&position| position >= count) {
        return Err(damaged());
    }
    Tensor::filled(dtype, shape, |bytes| {
        for (position, value) in positions.into_iter().zip(values.chunks(size)) {
            bytes[position * size..][..size].copy_from_slice(value);
        }
        Ok(())
    })
}
