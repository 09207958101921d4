//! An image of bytes under a sliding window, and its patches as the rows of a matrix.

use std::ops::Range;

use corten_ir::Dim;

use crate::kernels::Frame;
use crate::kernels::slide::Slide;
use crate::ptr::{Ptr, Rows};
use crate::simd::integers::Integers;

#[derive(Clone, Copy)]
pub(super) struct Image {
    pub start: Ptr<u8>,
    pub batch: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// From one image, row and pixel to the next.
    pub strides: [isize; 3],
    pub down: Slide,
    pub across: Slide,
    pub flip: u8,
}

impl Image {
    /// The step's operand 1.
    pub fn of(frame: &Frame, slides: &[Slide<Dim>; 2], flip: u8) -> Self {
        Self::of_size(frame, slides, flip, 1)
    }

    /// The same for elements of `size` bytes, each of which is taken as that many channels.
    pub fn of_size(frame: &Frame, slides: &[Slide<Dim>; 2], flip: u8, size: usize) -> Self {
        let [batch, height, width, channels] = frame.shape(1);
        let (start, strides) = (frame.first_byte(1, size), frame.strides(1).map(|stride| stride * size as isize));
        let [down, across] = slides.each_ref().map(|Slide { taps, stride, dilation, before, outputs }| {
            let [before, outputs] = [before, outputs].map(|size| size.evaluate(frame.symbols) as usize);
            Slide { taps: *taps, stride: *stride, dilation: *dilation, before, outputs }
        });
        Self { start, batch, height, width, channels: channels * size, strides, down, across, flip }
    }

    #[inline(always)]
    pub fn pixel(&self, image: usize, y: usize, x: usize) -> Ptr<u8> {
        let [per_image, per_row, per_pixel] = self.strides;
        self.start.offset(image as isize * per_image).offset(y as isize * per_row).offset(x as isize * per_pixel)
    }

    /// Writes the patch of each of the result's `pixels` as a row of flipped bytes, with `fill` for padding.
    ///
    /// # Safety
    /// The pixels are the result's. The rows, and 64 bytes after them, are this thread's to write.
    pub unsafe fn copy_patches<I: Integers>(self, ints: I, pixels: Range<usize>, fill: u8, to: Rows<u8>) {
        let Self { down, across, channels, .. } = self;
        // SAFETY: the caller's promise; only pixels inside the image are read.
        ints.enter(
            #[inline(always)]
            move || unsafe {
                let (flip, fill) = (ints.splat_byte(self.flip), ints.splat_byte(fill));
                let is_dense = self.strides[2] == channels as isize;
                let is_run = across.taps == 1 || (across.dilation == 1 && is_dense);
                let (run, line) = (across.taps * channels, pixels.start / across.outputs);
                let (mut image, mut row, mut column) =
                    (line / down.outputs, line % down.outputs, pixels.start % across.outputs);
                let mut done = 0;
                while done < pixels.len() {
                    let (count, patches) = ((across.outputs - column).min(pixels.len() - done), to.from(done, 0));
                    let (top, bottom) = (down.position(row, 0), down.position(row, down.taps - 1));
                    let is_inside = is_run && top < self.height && bottom < self.height;
                    for pixel in 0..count {
                        let (patch, x) = (patches.at(pixel, 0), across.position(column + pixel, 0));
                        if is_inside && x < self.width && x + across.taps <= self.width {
                            let (corner, step) = (self.pixel(image, top, x), down.dilation as isize * self.strides[1]);
                            // A short run moves faster with the pixels after it, as long as the line has them.
                            let is_short = run <= 32 && is_dense && (self.width - x) * channels >= 32;
                            for (from, to) in
                                (0..down.taps).map(|tap| (corner.offset(tap as isize * step), patch.add(tap * run)))
                            {
                                match run {
                                    ..=16 if is_short => copy_whole::<16>(from, to, self.flip),
                                    _ if is_short => copy_whole::<32>(from, to, self.flip),
                                    _ => copy_flipped(ints, from, to, run, flip),
                                }
                            }
                            continue;
                        }
                        for (tap, y) in (0..down.taps).map(|tap| (tap, down.position(row, tap))) {
                            for (side, x) in (0..across.taps).map(|side| (side, across.position(column + pixel, side)))
                            {
                                let to = patch.add(tap * run + side * channels);
                                match y < self.height && x < self.width {
                                    true => copy_flipped(ints, self.pixel(image, y, x), to, channels, flip),
                                    false => repeat(ints, fill, to, channels),
                                }
                            }
                        }
                    }
                    (done, column, row) = (done + count, 0, row + 1);
                    if row == down.outputs {
                        (image, row) = (image + 1, 0);
                    }
                }
            },
        );
    }
}

#[inline(always)]
unsafe fn copy_whole<const N: usize>(from: Ptr<u8>, to: Ptr<u8>, flip: u8) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut bytes = from.cast::<[u8; N]>().read();
        for byte in &mut bytes {
            *byte ^= flip;
        }
        to.cast().write(bytes);
    }
}

/// Reads `len` bytes, at least one, and writes whole registers.
#[inline(always)]
pub(super) unsafe fn copy_flipped<I: Integers>(ints: I, from: Ptr<u8>, to: Ptr<u8>, len: usize, flip: I::W) {
    let mut at = 0;
    // SAFETY: the caller's promise.
    unsafe {
        while at + I::BYTES < len {
            ints.store(to.add(at), ints.xor(ints.load(from.add(at)), flip));
            at += I::BYTES;
        }
        ints.store(to.add(at), ints.xor(ints.load_first(from.add(at), len - at), flip));
    }
}

/// Writes whole registers until `len` bytes are covered.
#[inline(always)]
pub(super) unsafe fn repeat<I: Integers>(ints: I, fill: I::W, to: Ptr<u8>, len: usize) {
    for vector in 0..len.div_ceil(I::BYTES) {
        // SAFETY: the caller's promise.
        unsafe { ints.store(to.add(vector * I::BYTES), fill) };
    }
}
