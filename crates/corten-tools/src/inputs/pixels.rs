//! Decodes a picture, and turns it upright.

use std::fmt::Display;
use std::io::{BufRead, Seek};

use corten::{Error, Result};
use corten_ir::{bail, ensure, error, fallible};
use image::codecs::png::PngDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, Limits, RgbImage, Rgba32FImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::resample::resample;

/// A width and a height.
pub type Size = [u32; 2];

/// The most pixels in a picture, before or after it is resized.
const MOST_PIXELS: u64 = 1 << 28;

pub(super) fn check_size(width: u64, height: u64) -> Result<Size> {
    let allowed = (1..=MOST_PIXELS).contains(&width.saturating_mul(height));
    ensure!(allowed, Input, "a picture must have from 1 to {MOST_PIXELS} pixels, not {width}x{height}");
    // The decoders would abort where memory is short.
    fallible::with_room::<[u16; 4]>((width * height) as usize)?;
    Ok([width as u32, height as u32])
}

fn damaged(cause: impl Display) -> Error {
    error!(Input, "the picture is damaged or incomplete: {}", cause.to_string().trim())
}

/// The format of a file that starts with `head`, if it is a picture.
pub(super) fn format_of(head: &[u8]) -> Result<Option<ImageFormat>> {
    match image::guess_format(head) {
        Ok(format) if ![ImageFormat::Png, ImageFormat::Jpeg].contains(&format) => {
            bail!(Input, "it is a picture in {} format: save it as PNG or JPEG", format!("{format:?}").to_uppercase())
        }
        format => Ok(format.ok()),
    }
}

pub(crate) struct Picture {
    stored: DynamicImage,
    orientation: Orientation,
}

impl Picture {
    pub fn decode(file: impl BufRead + Seek, format: ImageFormat) -> Result<Self> {
        match format {
            ImageFormat::Jpeg => Self::jpeg(file),
            _ => Self::png(file),
        }
    }

    fn png(file: impl BufRead + Seek) -> Result<Self> {
        let mut decoder = PngDecoder::with_limits(file, Limits::default()).map_err(damaged)?;
        check_size(decoder.dimensions().0.into(), decoder.dimensions().1.into())?;
        let orientation = decoder.orientation().map_err(damaged)?;
        Ok(Self { stored: DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation })
    }

    /// Through `image`, the missing half of a download would come out grey, with no error.
    fn jpeg(file: impl BufRead + Seek) -> Result<Self> {
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        // Cameras leave harmless stray bytes among the headers, so only the pixels are read strictly.
        let mut decoder = JpegDecoder::new_with_options(file, options.set_strict_mode(false));
        decoder.decode_headers().map_err(damaged)?;
        decoder.set_options(options.set_strict_mode(true));
        let (width, height) = decoder.dimensions().expect("the headers are decoded");
        let [width, height] = check_size(width as u64, height as u64)?;
        let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
        let pixels = RgbImage::from_raw(width, height, decoder.decode().map_err(damaged)?);
        let stored = pixels.ok_or_else(|| damaged("it has too few pixels"))?.into();
        Ok(Self { stored, orientation: orientation.unwrap_or(Orientation::NoTransforms) })
    }

    /// The size as a viewer shows it.
    pub fn size(&self) -> Size {
        self.turned([self.stored.width(), self.stored.height()])
    }

    /// Converts between stored and shown sizes.
    fn turned(&self, [width, height]: Size) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        }
    }

    /// The `middle` of the upright picture, [resampled](resample) to `size`.
    pub fn resample(&self, middle: Size, size: Size) -> Result<Rgba32FImage> {
        let mut resized = DynamicImage::from(resample(&self.stored, self.turned(middle), self.turned(size))?);
        resized.apply_orientation(self.orientation);
        Ok(resized.into_rgba32f())
    }
}
