//! How stored integers stand for real numbers.

use crate::Tensor;

/// `real = (stored - zero_point) * scale`.
///
/// `scale` and `zero_point` share a shape with the value's rank. Along each axis, one entry serves `block[axis]`
/// consecutive elements, or all of them if it is the only one: that covers per-tensor, per-channel and blocked forms.
#[derive(Clone, Debug, Hash)]
pub struct Quantization {
    pub scale: Tensor,
    pub zero_point: Tensor,
    pub block: alloc::vec::Vec<usize>,
}

impl Quantization {
    /// The scale and zero point of the element at row-major position `index` of `shape`.
    pub fn at(&self, shape: &[usize], mut index: usize) -> (f64, f64) {
        let (mut entry, mut stride) = (0, 1);
        for ((size, entries), block) in shape.iter().zip(self.scale.shape()).zip(&self.block).rev() {
            entry += (index % size / block).min(entries - 1) * stride;
            (index, stride) = (index / size, stride * entries);
        }
        (self.scale.get(entry).float(), self.zero_point.get(entry).float())
    }
}
