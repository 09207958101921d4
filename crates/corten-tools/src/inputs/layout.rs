//! Which of an input's axes are a picture's batch, channels, height and width.

use clap::ValueEnum;
use corten::{Extent, Port, Result};
use corten_ir::{bail, ensure};

use super::pixels::Size;

#[derive(Clone, Copy, ValueEnum)]
pub enum Layout {
    Nchw,
    Nhwc,
    Chw,
    Hwc,
    Nhw,
}

impl Layout {
    pub(crate) fn axes(self) -> &'static str {
        match self {
            Self::Nchw => "nchw",
            Self::Nhwc => "nhwc",
            Self::Chw => "chw",
            Self::Hwc => "hwc",
            Self::Nhw => "nhw",
        }
    }

    fn extent(self, port: &Port, axis: char) -> Option<&Extent> {
        port.shape.as_ref()?.get(self.axes().find(axis)?)
    }

    /// The size of an axis, if the port has it and fixes it.
    pub(crate) fn fixed(self, port: &Port, axis: char) -> Option<usize> {
        self.extent(port, axis)?.as_fixed()
    }

    pub(crate) fn has_rank_of(self, port: &Port) -> bool {
        port.shape.as_ref().is_none_or(|shape| shape.len() == self.axes().len())
    }

    /// The shape of a batch of pictures, and the strides of its channels, rows and columns.
    pub(crate) fn arrange(self, batch: usize, channels: usize, [width, height]: Size) -> (Vec<usize>, [usize; 3]) {
        let size = |axis| match axis {
            'n' => batch,
            'c' => channels,
            'h' => height as usize,
            _ => width as usize,
        };
        let stride = |axis| self.axes().chars().rev().take_while(|&other| other != axis).map(size).product();
        (self.axes().chars().map(size).collect(), ['c', 'h', 'w'].map(stride))
    }

    /// The one layout whose channel axis looks like one.
    pub(crate) fn of(port: &Port) -> Result<Self> {
        let ranked = || Self::value_variants().iter().copied().filter(|layout| layout.has_rank_of(port));
        ensure!(ranked().next().is_some(), Input, "a picture needs an input with three or four axes");
        let has_channels = |layout: &Self| match layout.extent(port, 'c') {
            Some(Extent::Fixed(size)) => [1, 3, 4].contains(size),
            Some(Extent::Named(name)) => name.eq_ignore_ascii_case("c") || name.to_lowercase().contains("channel"),
            _ => false,
        };
        let is_grey =
            Self::Nhw.has_rank_of(port) && ['h', 'w'].iter().all(|&axis| Self::Nhw.fixed(port, axis).is_some());
        match ranked().filter(has_channels).collect::<Vec<_>>()[..] {
            [layout] => Ok(layout),
            [] if is_grey => Ok(Self::Nhw),
            _ => bail!(Input, "cannot tell which axis holds a picture's channels: say with --layout"),
        }
    }
}
