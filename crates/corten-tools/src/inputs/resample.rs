//! Resizes a picture straight from its stored pixels, so that a large photograph is never held as floats.

use std::marker::PhantomData;

use corten::Result;
use corten_ir::{bail, error};
use image::{DynamicImage, Primitive, Rgba32FImage};
use resize::{PixelFormat, Type};

use super::pixels::Size;

/// The `middle` of a picture at a new `size`. Colours are multiplied by alpha, so that what hides behind a
/// transparent pixel does not bleed into its neighbours.
pub(super) fn resample(picture: &DynamicImage, middle: Size, size: Size) -> Result<Rgba32FImage> {
    let sizes = [[picture.width(), picture.height()], middle, size].map(|size| size.map(|side| side as usize));
    let pixels = match picture {
        DynamicImage::ImageLuma8(samples) => resize::<u8, 1>(samples, sizes),
        DynamicImage::ImageLumaA8(samples) => resize::<u8, 2>(samples, sizes),
        DynamicImage::ImageRgb8(samples) => resize::<u8, 3>(samples, sizes),
        DynamicImage::ImageRgba8(samples) => resize::<u8, 4>(samples, sizes),
        DynamicImage::ImageLuma16(samples) => resize::<u16, 1>(samples, sizes),
        DynamicImage::ImageLumaA16(samples) => resize::<u16, 2>(samples, sizes),
        DynamicImage::ImageRgb16(samples) => resize::<u16, 3>(samples, sizes),
        DynamicImage::ImageRgba16(samples) => resize::<u16, 4>(samples, sizes),
        other => bail!(Unsupported, "cannot resize {:?} pixels", other.color()),
    };
    let pixels = pixels.map_err(|cause| error!(Memory, "cannot resize the picture: {cause}"))?;
    Ok(Rgba32FImage::from_raw(size[0], size[1], pixels.into_flattened()).expect("the pixels were made for this size"))
}

fn resize<S: Primitive + Into<f32> + Send + Sync, const CHANNELS: usize>(
    samples: &[S],
    [whole, middle, size]: [[usize; 2]; 3],
) -> resize::Result<Vec<[f32; 4]>> {
    let [left, top] = [0, 1].map(|side| (whole[side] - middle[side]) / 2);
    let source = &samples.as_chunks::<CHANNELS>().0[top * whole[0] + left..];
    if whole == middle && middle == size {
        return Ok(source.iter().copied().map(premultiplied).collect());
    }
    let mut pixels = vec![[0.0; 4]; size[0] * size[1]];
    let mut resizer = resize::new(middle[0], middle[1], size[0], size[1], Premultiplied(PhantomData), Type::Triangle)?;
    resizer.resize_stride(source, whole[0], &mut pixels)?;
    Ok(pixels)
}

/// Grey or RGB, with or without alpha, as RGBA from 0 to 1.
fn premultiplied<S: Primitive + Into<f32>, const CHANNELS: usize>(pixel: [S; CHANNELS]) -> [f32; 4] {
    let levels = pixel.map(|sample| sample.into() * S::DEFAULT_MAX_VALUE.into().recip());
    let alpha = if CHANNELS.is_multiple_of(2) { levels[CHANNELS - 1] } else { 1.0 };
    let [red, green, blue] = [0, 1, 2].map(|colour| alpha * levels[if CHANNELS < 3 { 0 } else { colour }]);
    [red, green, blue, alpha]
}

struct Premultiplied<Pixel>(PhantomData<Pixel>);

impl<S: Primitive + Into<f32> + Send + Sync, const CHANNELS: usize> PixelFormat for Premultiplied<[S; CHANNELS]> {
    type InputPixel = [S; CHANNELS];
    type OutputPixel = [f32; 4];
    type Accumulator = [f32; 4];

    fn new() -> [f32; 4] {
        [0.0; 4]
    }

    fn add(&self, sum: &mut [f32; 4], pixel: [S; CHANNELS], weight: f32) {
        Self::add_acc(sum, premultiplied(pixel), weight);
    }

    fn add_acc(sum: &mut [f32; 4], pixel: [f32; 4], weight: f32) {
        sum.iter_mut().zip(pixel).for_each(|(sum, level)| *sum += level * weight);
    }

    fn into_pixel(&self, sum: [f32; 4]) -> [f32; 4] {
        sum
    }
}
