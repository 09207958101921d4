//! The meaning of the primitives that move elements.

use crate::{Binary, PadMode, Result, Scalar, Strided, Tensor, ensure};

/// A dense copy of what `layout` reads from `x`, or `x` itself if that is all of it in order.
pub fn view(x: &Tensor, layout: &Strided) -> Result<Tensor> {
    ensure!(layout.fits(x.len()), Model, "a view of shape {:?} reaches outside {:?}", layout.shape, x.shape());
    let dense = Strided::dense(&layout.shape);
    let in_order =
        (0..layout.shape.len()).all(|axis| layout.shape[axis] == 1 || layout.strides[axis] == dense.strides[axis]);
    if in_order && layout.count() == x.len() {
        return x.reinterpret(x.dtype(), &layout.shape);
    }
    fn copy<const SIZE: usize>(source: &[u8], layout: &Strided, target: &mut [u8]) {
        let (source, target) = (source.as_chunks::<SIZE>().0, target.as_chunks_mut::<SIZE>().0);
        let (width, step) = (layout.shape.last().map_or(1, |&size| size.max(1)), layout.strides.last().unwrap_or(&0));
        for (row, elements) in target.chunks_mut(width).enumerate() {
            let start = layout.position(row * width);
            for (column, element) in elements.iter_mut().enumerate() {
                *element = source[(start + column as isize * step) as usize];
            }
        }
    }
    Tensor::filled(x.dtype(), &layout.shape, |bytes| {
        match x.dtype().size() {
            1 => copy::<1>(x.bytes(), layout, bytes),
            2 => copy::<2>(x.bytes(), layout, bytes),
            4 => copy::<4>(x.bytes(), layout, bytes),
            _ => copy::<8>(x.bytes(), layout, bytes),
        }
        Ok(())
    })
}

pub(super) fn concat(parts: &[Tensor], axis: usize, shape: &[usize]) -> Result<Tensor> {
    let rows: usize = shape[..axis].iter().product();
    Tensor::filled(parts[0].dtype(), shape, |bytes| {
        let mut end = 0;
        for row in 0..rows {
            for part in parts.iter().map(Tensor::bytes) {
                let width = part.len() / rows;
                bytes[end..][..width].copy_from_slice(&part[row * width..][..width]);
                end += width;
            }
        }
        Ok(())
    })
}

/// Which position of an axis of `size` supplies `position`, which may lie outside it. `None` is the constant.
pub fn padded_source(mode: PadMode, position: isize, size: usize) -> Option<usize> {
    let size = size as isize;
    let mirror = |period: isize, last: isize| match position.rem_euclid(period.max(1)) {
        forward if forward < size => forward,
        backward => last - backward,
    };
    let source = match mode {
        _ if (0..size).contains(&position) => position,
        PadMode::Constant(_) => return None,
        PadMode::Edge => position.clamp(0, size - 1),
        PadMode::Reflect => mirror(2 * size - 2, 2 * size - 2),
        PadMode::Symmetric => mirror(2 * size, 2 * size - 1),
        PadMode::Wrap => position.rem_euclid(size),
    };
    Some(source as usize)
}

pub(super) fn pad(x: &Tensor, before: &[usize], mode: PadMode, shape: &[usize]) -> Result<Tensor> {
    let fill = if let PadMode::Constant(fill) = mode { fill } else { Scalar::Int(0) };
    Tensor::from_fn(x.dtype(), shape, |mut index| {
        let (mut source, mut stride) = (0, 1);
        for axis in (0..shape.len()).rev() {
            let position = (index % shape[axis]) as isize - before[axis] as isize;
            let Some(position) = padded_source(mode, position, x.shape()[axis]) else { return fill };
            source += position * stride;
            (index, stride) = (index / shape[axis], stride * x.shape()[axis]);
        }
        x.get(source)
    })
}

/// The position that `index` names on an axis of `size`; negative ones count from the end.
pub fn resolve_index(index: i64, size: usize) -> Result<usize> {
    let position = if index < 0 { index + size as i64 } else { index };
    ensure!((0..size as i64).contains(&position), Input, "index {index} is outside an axis of size {size}");
    Ok(position as usize)
}

pub(super) fn gather(data: &Tensor, indices: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let (size, indices) = (data.shape()[axis], indices.values::<i64>()?);
    let width = data.shape()[axis + 1..].iter().product::<usize>() * data.dtype().size();
    Tensor::filled(data.dtype(), shape, |bytes| {
        for (row, target) in bytes.chunks_mut(width).enumerate() {
            let source = row / indices.len() * size + resolve_index(indices[row % indices.len()], size)?;
            target.copy_from_slice(&data.bytes()[source * width..][..width]);
        }
        Ok(())
    })
}

pub(super) fn scatter(data: &Tensor, indices: &Tensor, updates: &Tensor, combine: Option<Binary>) -> Result<Tensor> {
    let (dtype, rows) = (data.dtype(), data.shape()[0]);
    let width = data.len() / rows;
    Tensor::filled(dtype, data.shape(), |bytes| {
        bytes.copy_from_slice(data.bytes());
        for (row, &index) in indices.values::<i64>()?.iter().enumerate() {
            let start = resolve_index(index, rows)? * width;
            for column in 0..width {
                let (old, new) = (Scalar::load(dtype, bytes, start + column), updates.get(row * width + column));
                combine.map_or(new, |op| super::binary(op, old, new)).store(dtype, bytes, start + column);
            }
        }
        Ok(())
    })
}
