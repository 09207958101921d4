//! Max pooling of bytes.

use corten_ir::{Dim, Layout, Result, Value, Window};

use super::image::Image;
use crate::axes::chunks;
use crate::kernels::fits::with_adjacent_columns;
use crate::kernels::slide::{Slide, as_image};
use crate::kernels::{Frame, Kernel};
use crate::lowering::Lowering;
use crate::ptr::Rows;
use crate::simd::Simd;
use crate::simd::integers::{IntegerSet, Integers, with_integers};

pub(super) fn lower<S: Simd>(lowering: &mut Lowering<S>, value: Value, window: &Window) -> Result<()> {
    let graph = lowering.graph;
    let (channels, outer) = graph.shape(value).split_last().expect("an image has channels");
    let as_rows = |layout: &Layout| {
        with_adjacent_columns(&layout.reshape(&[outer.iter().product(), channels.clone()], &graph.guards)?)
    };
    let image = lowering.operand_fitting(graph[value].inputs[0], as_image)?;
    let operands = vec![lowering.target(value, as_rows), image];
    let (slides, flip) = (Slide::both(graph, value, window), super::flip(graph.dtype(value)));
    lowering.emit(Some(value), operands, MaxPool { set: super::set_of(lowering), slides, flip });
    Ok(())
}

/// Operands: the result `[pixels, channels]` and the image.
struct MaxPool {
    set: IntegerSet,
    slides: [Slide<Dim>; 2],
    flip: u8,
}

/// The taps of one output that lie within `len`: where the first is, and how many there are.
#[inline(always)]
fn taps_inside(slide: &Slide, output: usize, len: usize) -> (usize, usize) {
    let mut inside = (0..slide.taps).map(|tap| slide.position(output, tap)).filter(|&position| position < len);
    match slide.position(output, 0) {
        first if first < len && slide.position(output, slide.taps - 1) < len => (first, slide.taps),
        _ => inside.next().map_or((0, 0), |first| (first, 1 + inside.count())),
    }
}

/// Computes one row of the result, counted through the batch.
unsafe fn pool_row<I: Integers>(ints: I, image: Image, row: usize, to: Rows<u8>) {
    let Image { down, across, .. } = image;
    // SAFETY: the caller's promise; only pixels inside the image are read.
    ints.enter(
        #[inline(always)]
        move || unsafe {
            let (flip, (top, height)) =
                (ints.splat_byte(image.flip), taps_inside(&down, row % down.outputs, image.height));
            let (number, steps) = (
                row / down.outputs,
                [down.dilation as isize * image.strides[1], across.dilation as isize * image.strides[2]],
            );
            for pixel in 0..across.outputs {
                let (left, width) = taps_inside(&across, pixel, image.width);
                for channels in chunks(0..image.channels, I::BYTES) {
                    let (corner, mut peaks) = (image.pixel(number, top, left).add(channels.start), ints.splat(0));
                    for y in 0..height as isize {
                        for x in 0..width as isize {
                            let bytes = ints.load_first(corner.offset(y * steps[0] + x * steps[1]), channels.len());
                            peaks = ints.max_bytes(peaks, ints.xor(bytes, flip));
                        }
                    }
                    ints.store_first(to.at(pixel, channels.start), ints.xor(peaks, flip), channels.len());
                }
            }
        },
    );
}

impl Kernel for MaxPool {
    fn describe(&self) -> String {
        format!("integer max pool {:?}", [self.slides[0].taps, self.slides[1].taps])
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let image = Image::of(frame, &self.slides, self.flip);
        let result = Rows { start: frame.first::<u8>(0), stride: frame.layouts[0].strides[0] };
        let cycles = frame.layouts[0].count() / (2 * self.set.lanes()) * image.down.taps * image.across.taps;
        frame.team.share(image.batch * image.down.outputs, cycles, &|tasks| {
            for row in tasks {
                // SAFETY: the caller's promise; each task has its own row of the result.
                unsafe {
                    with_integers!(self.set, |ints| pool_row(
                        ints,
                        image,
                        row,
                        result.from(row * image.across.outputs, 0)
                    ))
                };
            }
        });
        Ok(())
    }
}
