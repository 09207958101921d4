//! Fits a picture to an input's layout, size and type.

use clap::{Args, ValueEnum};
use corten::{Model, Port, Result, Scalar, Tensor};
use corten_ir::{bail, ensure};

use super::convert::quantize;
use super::generated::sizes_in;
use super::layout::Layout;
use super::normalize::NormalizeArgs;
use super::pixels::{Picture, Size, check_size};

/// Where `levels` puts grey.
const GREY: usize = 4;
const WHITE: u8 = 255;

#[derive(Args, Clone)]
pub struct PictureArgs {
    #[command(flatten)]
    pub values: NormalizeArgs,

    /// Put blue first and red last, as OpenCV does
    #[arg(long, help_heading = "Pictures")]
    pub bgr: bool,

    /// How to reach the input's proportions
    #[arg(long, value_name = "HOW", default_value = "stretch", conflicts_with = "crop", help_heading = "Pictures")]
    pub fit: Fit,

    /// Crop to this share of the largest middle that fits; 0.875 is ImageNet's usual 224 of 256
    #[arg(long, value_name = "SHARE", value_parser = share, help_heading = "Pictures")]
    pub crop: Option<f64>,

    /// The size for an input that leaves it open [default: the picture's own]
    #[arg(long, value_name = "WIDTHxHEIGHT", value_parser = size, help_heading = "Pictures")]
    pub size: Option<Size>,

    /// The order of the input's axes [default: told from its shape]
    #[arg(long, ignore_case = true, help_heading = "Pictures")]
    pub layout: Option<Layout>,

    /// The grey level behind transparent pixels and in padding
    #[arg(long, value_name = "0..255", default_value_t = WHITE, help_heading = "Pictures")]
    pub background: u8,
}

impl Default for PictureArgs {
    fn default() -> Self {
        let (values, bgr, crop, size, layout) = Default::default();
        Self { values, bgr, fit: Fit::Stretch, crop, size, layout, background: WHITE }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Fit {
    /// Keep the whole picture and change its proportions
    Stretch,
    /// Keep the proportions and cut off the edges
    Crop,
    /// Keep the proportions and add borders
    Pad,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share: &f64| share > 0.0 && share <= 1.0)
        .ok_or("expected a share up to 1, such as 0.875")
}

fn size(text: &str) -> Result<Size, &'static str> {
    let side = |size: usize| u32::try_from(size).ok().filter(|&size| size > 0);
    let sides = match sizes_in(text).as_deref() {
        Some(&[both]) => side(both).map(|both| [both; 2]),
        Some(&[width, height]) => side(width).zip(side(height)).map(Size::from),
        _ => None,
    };
    sides.ok_or("expected a width and a height, such as 640x480")
}

impl PictureArgs {
    /// These options, with what the model's file says of `port` where they say nothing.
    pub(crate) fn as_stated_by(&self, model: &Model, port: &Port) -> Self {
        let (metadata, mut args) = (model.metadata(), self.clone());
        let entry = |key: &str| metadata.iter().find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, text)| &**text);
        args.bgr |= entry("Image.BitmapPixelFormat").is_some_and(|format| format.to_lowercase().starts_with("bgr"));
        if self.values.is_unset() && port.dtype.is_float() {
            args.values = NormalizeArgs::stated(entry, model.inputs()[0].name == port.name).unwrap_or_default();
        }
        args
    }

    pub(crate) fn layout_of(&self, port: &Port) -> Result<Layout> {
        let layout = self.layout.map_or_else(|| Layout::of(port), Ok)?;
        let axes = layout.axes();
        ensure!(layout.has_rank_of(port), Input, "--layout {axes} needs an input with {} axes", axes.len());
        Ok(layout)
    }

    /// The tensor, and a line on how it was made.
    pub(crate) fn fit(&self, picture: &Picture, port: &Port) -> Result<(Tensor, String)> {
        let layout = self.layout_of(port)?;
        let axes = layout.axes();
        let channels = layout.fixed(port, 'c').unwrap_or(if axes.contains('c') { 3 } else { 1 });
        let (order, colours): (&[usize], _) = match (channels, self.bgr) {
            (1, _) => (&[GREY], "grey"),
            (3, false) => (&[0, 1, 2], "RGB"),
            (3, true) => (&[2, 1, 0], "BGR"),
            (4, false) => (&[0, 1, 2, 3], "RGBA"),
            (4, true) => (&[2, 1, 0, 3], "BGRA"),
            _ => bail!(Input, "a picture has 1, 3 or 4 channels, not {channels}"),
        };
        let (own, size) = (picture.size(), self.size_for(picture, port, layout)?);
        let (middle, inner, verb) = match self.fit {
            _ if let Some(share) = self.crop => {
                let part = |side: u32| ((f64::from(side) * share).round() as u32).clamp(1, side);
                (largest_within(own, size).map(part), size, "cropped")
            }
            Fit::Stretch => (own, size, "resized"),
            Fit::Crop => (largest_within(own, size), size, "cropped"),
            Fit::Pad => (own, largest_within(size, own), "padded"),
        };
        let (scales, values) = self.values.scales(port, order)?;
        let pixels = picture.resample(middle, inner)?;

        let [width, height] = size;
        let (shape, [c, h, w]) = layout.arrange(layout.fixed(port, 'n').unwrap_or(1), channels, size);
        let [left, top] = [0, 1].map(|side| (size[side] - inner[side]) / 2);
        let (dtype, quantization) = (port.dtype, port.quantization.filter(|_| !self.values.is_unset()));
        let stored = |value: f64| match quantization {
            _ if dtype.is_float() => Scalar::from(value),
            Some(quantization) => quantize(value, quantization, dtype),
            None => Scalar::from(value.round() as i64),
        };
        let paint = |bytes: &mut [u8]| {
            for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
                let pixel = pixels.get_pixel_checked(x.wrapping_sub(left), y.wrapping_sub(top));
                let levels = self.levels(pixel.map_or([0.0; 4], |pixel| pixel.0), channels == 4);
                for (channel, (&colour, (factor, offset))) in order.iter().zip(&scales).enumerate() {
                    let value = levels[colour] * factor + offset;
                    let position = channel * c + y as usize * h + x as usize * w;
                    stored(value).store(dtype, bytes, position);
                }
            }
        };
        let tensor = Tensor::filled(dtype, &shape, |batch| {
            batch.chunks_exact_mut(channels * width as usize * height as usize * dtype.size()).for_each(paint);
            Ok(())
        })?;
        let resized = if own == size && middle == own { String::new() } else { format!(" {verb} to {width}x{height}") };
        Ok((tensor, format!("{}x{} picture{resized}, {colours}, {values}", own[0], own[1])))
    }

    /// If the input fixes only one side, the other keeps the picture's proportions.
    fn size_for(&self, picture: &Picture, port: &Port, layout: Layout) -> Result<Size> {
        let own = picture.size().map(u64::from);
        let fixed = ['w', 'h'].map(|axis| layout.fixed(port, axis).map(|size| size as u64));
        let [width, height] = match (self.size, fixed) {
            (Some(size), _) => size.map(u64::from),
            (_, [Some(width), Some(height)]) => [width, height],
            (_, [Some(width), None]) => [width, scaled(width, own[1], own[0])],
            (_, [None, Some(height)]) => [scaled(height, own[0], own[1]), height],
            (_, [None, None]) => own,
        };
        let fits = fixed.iter().zip([width, height]).all(|(fixed, side)| fixed.is_none_or(|fixed| fixed == side));
        ensure!(fits, Input, "--size {width}x{height} differs from the sides that the input fixes");
        check_size(width, height)
    }

    /// Red, green, blue, alpha and grey from 0 to 1, of a pixel whose colours are multiplied by its alpha.
    fn levels(&self, pixel: [f32; 4], keep_alpha: bool) -> [f64; 5] {
        let [red, green, blue, alpha] = pixel.map(f64::from);
        let [red, green, blue] = [red, green, blue].map(|level| match keep_alpha && alpha > 0.0 {
            true => level / alpha,
            false => level + (1.0 - alpha) * f64::from(self.background) / 255.0,
        });
        // The weights of BT.601, which Pillow and OpenCV use.
        [red, green, blue, alpha, 0.299 * red + 0.587 * green + 0.114 * blue]
    }
}

/// `size * numerator / denominator`, rounded, and at least 1.
fn scaled(size: u64, numerator: u64, denominator: u64) -> u64 {
    (size.saturating_mul(numerator).saturating_add(denominator / 2) / denominator).max(1)
}

/// The largest size within `frame` that has the proportions of `shape`.
fn largest_within(frame: Size, shape: Size) -> Size {
    let ([width, height], shape) = (frame.map(u64::from), shape.map(u64::from));
    [scaled(height, shape[0], shape[1]).min(width) as u32, scaled(width, shape[1], shape[0]).min(height) as u32]
}
