//! Decodes and resamples a picture.

use std::io::{BufRead, Seek};

use corten::Result;
use corten_ir::{bail, error};
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgba32FImage};

/// A width and a height.
pub(super) type Size = [u32; 2];

/// The most pixels in a picture, before or after it is resized.
pub(super) const MOST_PIXELS: u64 = 1 << 28;

/// The format of a file that starts with `head`, if it is a picture.
pub(super) fn format_of(head: &[u8]) -> Result<Option<ImageFormat>> {
    match image::guess_format(head) {
        Ok(format) if !format.reading_enabled() => {
            bail!(Input, "it is a picture in {} format: save it as PNG or JPEG", format!("{format:?}").to_uppercase())
        }
        format => Ok(format.ok()),
    }
}

pub(super) struct Picture {
    stored: DynamicImage,
    orientation: Orientation,
}

impl Picture {
    pub fn decode(file: impl BufRead + Seek, format: ImageFormat) -> Result<Self> {
        let damaged = |cause: ImageError| error!(Input, "the picture is damaged or incomplete: {cause}");
        let mut decoder = ImageReader::with_format(file, format).into_decoder().map_err(damaged)?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) > MOST_PIXELS {
            bail!(Input, "a picture of {width}x{height} is past the limit of {MOST_PIXELS} pixels");
        }
        let orientation = decoder.orientation().map_err(damaged)?;
        Ok(Self { stored: DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation })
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

    /// The `middle` of the upright picture, resized to `size`. Colours are multiplied by alpha, so that what hides
    /// behind a transparent pixel does not bleed into its neighbours.
    pub fn resample(&self, middle: Size, size: Size) -> Rgba32FImage {
        let ([width, height], [new_width, new_height]) = (self.turned(middle), self.turned(size));
        let (left, top) = ((self.stored.width() - width) / 2, (self.stored.height() - height) / 2);
        let mut pixels = self.stored.crop_imm(left, top, width, height).into_rgba32f();
        for pixel in pixels.pixels_mut() {
            let [red, green, blue, alpha] = pixel.0;
            pixel.0 = [red * alpha, green * alpha, blue * alpha, alpha];
        }
        let mut resized = DynamicImage::from(imageops::resize(&pixels, new_width, new_height, FilterType::Triangle));
        resized.apply_orientation(self.orientation);
        resized.into_rgba32f()
    }
}
