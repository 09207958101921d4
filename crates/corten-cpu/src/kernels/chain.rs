//! Runs a depthwise convolution or pool together with the products around it, a few lines of the image at a time.
//!
//! The wide tensors between them, which would stream out to the shared cache and back, then exist only as small
//! windows in each thread's own.

use std::ops::Range;

use corten_compile::Work;
use corten_ir::{Buffer, Dim, Layout, Result, Strided};

use super::slide::Slide;
use super::{Frame, Kernel};
use crate::axes::Split;
use crate::program::{Operand, Step, Storage, Store};
use crate::ptr::Ptr;

/// With fewer floats than this per thread, the lines that threads repeat cost more than passing them between cores.
const LARGE: usize = 16 << 10;
/// About how many bytes the lines of one task take in the widest tensor.
const TASK_BYTES: usize = 192 << 10;
/// Each task reads all of a stage's weights again.
pub(super) const MOST_WEIGHTS: usize = 32 << 10;

/// A kernel that can compute any run of whole lines of its result `[1, pixels, channels]` on one thread.
pub(crate) trait Stage {
    /// `None` for a product, which reads a dense operand pixel for pixel.
    fn window(&self) -> Option<Window>;

    /// # Safety
    /// As for [`Kernel::run`], for these pixels and those that they read. The first scratch memory is this thread's.
    unsafe fn run_pixels(&self, frame: &Frame, pixels: Range<usize>);
}

/// Which lines of its image `[batch, height, width, channels]` a stage reads.
pub(crate) struct Window {
    span: usize,
    stride: usize,
    before: Dim,
    /// The result's height and width.
    extent: [Dim; 2],
}

impl Window {
    pub(super) fn of([down, across]: [&Slide<Dim>; 2]) -> Self {
        let extent = [down.outputs.clone(), across.outputs.clone()];
        Self { span: down.span(1), stride: down.stride, before: down.before.clone(), extent }
    }
}

/// Replaces each run of steps that gains from it with one chain.
///
/// A chain gives the same bits at every size, so the call with these `symbols` decides, and no guard is recorded.
pub(crate) fn link(steps: Vec<Step>, stores: &mut [Store], symbols: &[i64], threads: usize) -> Vec<Step> {
    let mut mentions = vec![0; stores.len()];
    steps.iter().flat_map(|step| &step.operands).for_each(|operand| mentions[operand.store] += 1);
    let window = |step: &Step| step.kernel.as_stage().map(Stage::window);
    let feeds = |stores: &[Store], producer: &Step, consumer: &Step| {
        let (written, read) = (&producer.operands[0], &consumer.operands[1]);
        let store = &stores[written.store];
        let is_whole = |layout: &Layout| layout.is_contiguous() && layout.shape.iter().product::<Dim>() == store.count;
        (written.store == read.store && mentions[read.store] == 2 && matches!(store.storage, Storage::Arena))
            && (is_whole(&written.layout)
                && is_whole(&read.layout)
                && written.layout.shape.last() == read.layout.shape.last())
            // Steps on bytes are so short that the waits between them count too.
            && (store.dtype.is_byte() || store.count.evaluate(symbols) as usize >= LARGE * threads)
    };
    let (mut linked, mut steps): (Vec<Step>, _) = (Vec::new(), steps.into_iter().peekable());
    while let Some(step) = steps.next() {
        // Each thread repeats the lines at the edge of its share, so that share must be more than a few.
        let Some(own) = window(&step).flatten().filter(|own| own.extent[0].evaluate(symbols) as usize >= 4 * threads)
        else {
            linked.push(step);
            continue;
        };
        let is_product = |other: &Step| matches!(window(other), Some(None));
        let source = linked.pop_if(|earlier| is_product(earlier) && feeds(stores, earlier, &step));
        let drain = steps.next_if(|later| is_product(later) && feeds(stores, &step, later));
        let middle = usize::from(source.is_some());
        let mut members: Vec<Step> = source.into_iter().chain([step]).chain(drain).collect();
        if members.len() == 1 {
            linked.append(&mut members);
            continue;
        }
        members[1..].iter().for_each(|member| stores[member.operands[1].store].storage = Storage::Windows);
        let element_sizes = [1, 0].map(|operand| stores[members[middle].operands[operand].store].dtype.size());
        linked.push(Chain::step(members, middle, own, element_sizes));
    }
    linked
}

/// Operands: the result, the windowed stage's result as `[batch, height, width, channels]`, then each stage's own.
struct Chain {
    stages: Vec<(Box<dyn Kernel>, Range<usize>)>,
    /// The position of the stage that has the window.
    middle: usize,
    window: Window,
    /// In bytes, of that stage's image and result.
    element_sizes: [usize; 2],
}

/// How a call's image is cut, and how many bytes the two windows need.
struct Sizes {
    lines: Split,
    input_line: usize,
    input_bytes: usize,
    output_bytes: usize,
}

impl Chain {
    fn step(members: Vec<Step>, middle: usize, window: Window, element_sizes: [usize; 2]) -> Step {
        let (result, image) = (&members[middle].operands[0], &members[middle].operands[1].layout.shape);
        let layout = Layout::dense(&[&image[0], &window.extent[0], &window.extent[1], &image[3]].map(Dim::clone));
        let mut operands =
            vec![members[members.len() - 1].operands[0].clone(), Operand { store: result.store, layout }];
        let (origin, mut stages) = (members[middle].origin.clone(), Vec::new());
        let work = members.iter().map(|member| member.work.clone()).reduce(Work::then).unwrap_or_default();
        for member in members {
            stages.push((member.kernel, operands.len()..operands.len() + member.operands.len()));
            operands.extend(member.operands);
        }
        Step { kernel: Box::new(Self { stages, middle, window, element_sizes }), operands, origin, work }
    }

    fn image<'a>(&self, layouts: &'a [Strided]) -> &'a [usize] {
        &layouts[self.stages[self.middle].1.start + 1].shape
    }

    fn sizes(&self, layouts: &[Strided]) -> Sizes {
        let (image, result, Window { span, stride, .. }) = (self.image(layouts), &layouts[1].shape, &self.window);
        let input_line = image[2] * image[3] * self.element_sizes[0];
        let lines = Split::at_most(result[1], 1, TASK_BYTES / (input_line * stride));
        let lines = Split::new(result[1], 1, lines.parts.next_multiple_of(2));
        let input_bytes = (((lines.longest() - 1) * stride + span) * input_line).next_multiple_of(Buffer::ALIGNMENT);
        let output_bytes =
            (lines.longest() * result[2] * result[3] * self.element_sizes[1]).next_multiple_of(Buffer::ALIGNMENT);
        Sizes { lines, input_line, input_bytes, output_bytes }
    }

    /// Runs one stage, with its result and its input in the given places if they are windows.
    unsafe fn run_stage(&self, frame: &Frame, index: usize, pixels: Range<usize>, [result, input]: [Ptr<u8>; 2]) {
        let (kernel, own) = &self.stages[index];
        let windows = [(index + 1 < self.stages.len()).then_some(result), (index > 0).then_some(input)];
        let frame =
            Frame { layouts: &frame.layouts[own.clone()], operands: &frame.operands[own.clone()], windows, ..*frame };
        // SAFETY: the caller's promise.
        unsafe { kernel.as_stage().expect("only stages are linked").run_pixels(&frame, pixels) }
    }
}

impl Kernel for Chain {
    fn describe(&self) -> String {
        self.stages.iter().map(|(kernel, _)| kernel.describe()).collect::<Vec<_>>().join(" → ")
    }

    fn overhangs(&self, operand: usize) -> bool {
        self.stages.iter().any(|(kernel, own)| own.contains(&operand) && kernel.overhangs(operand - own.start))
    }

    fn scratch(&self, layouts: &[Strided]) -> usize {
        let sizes = self.sizes(layouts);
        let own = self.stages.iter().map(|(kernel, own)| kernel.scratch(&layouts[own.clone()])).max();
        (sizes.input_bytes + sizes.output_bytes) / size_of::<f32>() + own.unwrap_or(0)
    }

    unsafe fn run(&self, frame: &Frame) -> Result<()> {
        let (Sizes { lines, input_line, input_bytes, output_bytes }, image) =
            (self.sizes(frame.layouts), self.image(frame.layouts));
        let ([batch, height, width, channels], Window { span, stride, before, .. }) = (frame.shape(1), &self.window);
        let top = before.evaluate(frame.symbols) as usize;
        frame.team.share(batch * lines.parts, usize::MAX, &|tasks| {
            // The input lines that the window holds, counted through all images.
            let (inputs, mut held) = (frame.scratch(tasks.worker).cast::<u8>(), 0..0);
            let windows = input_bytes + output_bytes;
            let frame = &Frame { scratch: inputs.add(windows), scratch_each: frame.scratch_each - windows, ..*frame };
            for task in tasks {
                let (index, own) = (task / lines.parts, lines.part(task % lines.parts));
                let inside = |line: usize| index * image[1] + line.saturating_sub(top).min(image[1]);
                let needed = inside(own.start * stride)..inside((own.end - 1) * stride + span);
                let pixels = (index * height + own.start) * width..(index * height + own.end) * width;
                // Where the two tensors would start, for the lines in use to fall in the windows.
                let input = inputs.offset(-((needed.start * input_line) as isize));
                let output =
                    inputs.add(input_bytes).offset(-((pixels.start * channels * self.element_sizes[1]) as isize));
                // SAFETY: the caller's promise; `scratch` made room for both windows, and each task has its own lines.
                unsafe {
                    if self.middle > 0 {
                        let kept = if held.contains(&needed.start) {
                            needed.start..held.end.min(needed.end)
                        } else {
                            needed.start..needed.start
                        };
                        for line in kept.clone().filter(|_| held.start < needed.start) {
                            input
                                .add(line * input_line)
                                .copy_from(inputs.add((line - held.start) * input_line), input_line);
                        }
                        self.run_stage(frame, 0, kept.end * image[2]..needed.end * image[2], [input; 2]);
                        held = needed;
                    }
                    self.run_stage(frame, self.middle, pixels.clone(), [output, input]);
                    if self.middle + 1 < self.stages.len() {
                        self.run_stage(frame, self.middle + 1, pixels, [output; 2]);
                    }
                }
            }
        });
        Ok(())
    }
}
