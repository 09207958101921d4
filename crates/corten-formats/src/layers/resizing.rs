//! TensorFlow's resizing, which Arm NN has taken over.

use corten_ir::{Alignment, Filter, Rounding, Sampling};

pub fn sampling(is_bilinear: bool, align_corners: bool, half_pixel: bool) -> Sampling {
    match (is_bilinear, align_corners, half_pixel) {
        (true, true, _) => Sampling::new(Filter::Linear, Alignment::Corners),
        (true, false, true) => Sampling::new(Filter::Linear, Alignment::HalfPixel),
        (true, false, false) => Sampling::new(Filter::Linear, Alignment::Origin),
        (false, true, _) => Sampling::new(Filter::Nearest(Rounding::HalfUp), Alignment::Corners),
        (false, false, true) => Sampling::new(Filter::Nearest(Rounding::Down), Alignment::Middles),
        (false, false, false) => Sampling::new(Filter::Nearest(Rounding::Down), Alignment::Origin),
    }
}
