//! What is learnt about a matrix as its panels are scaled, and kept for the products with it.

use std::sync::Mutex;

use super::columns::{PanelTerms, scale_panel};
use super::fixed;
use crate::simd::Simd;

/// With fewer rows, a product waits for its weights however it multiplies.
const FEWEST_ROWS: usize = 12;

pub(in crate::kernels) struct Balance {
    pub panels: Vec<PanelTerms>,
    pub steps: Steps,
}

/// What the left operand's rows are balanced against.
pub(in crate::kernels) enum Steps {
    /// The mean square of each row of scaled weights, in the pairing panel where it is least.
    Floats { strengths: Vec<f32> },
    /// The [sizes](fixed::step_sizes) that the rows of weights had.
    Fixed { sizes: Vec<f32> },
}

impl Steps {
    /// Whether a product of so many `rows` on the left gains by balancing them, or cannot do without.
    pub fn suit(&self, rows: usize) -> bool {
        match self {
            Self::Floats { strengths } => rows >= FEWEST_ROWS && strengths[0] < f32::MAX,
            Self::Fixed { .. } => true,
        }
    }

    /// The floats that a row on the left takes once it is balanced.
    pub fn lanes(&self) -> usize {
        match self {
            Self::Floats { strengths } => strengths.len(),
            Self::Fixed { sizes } => sizes.len() / 2,
        }
    }

    /// The steps of the sum, with any zeros that were added.
    pub fn depth(&self) -> usize {
        let (Self::Floats { strengths: steps } | Self::Fixed { sizes: steps }) = self;
        steps.len()
    }
}

/// Makes a [`Balance`], from panels that any thread may bring.
pub(in crate::kernels) struct Balancer {
    /// Present for fixed point.
    sizes: Option<Vec<f32>>,
    panels_and_strengths: Mutex<(Vec<PanelTerms>, Vec<f32>)>,
}

impl Balancer {
    pub fn of_floats(panels: usize, depth: usize) -> Self {
        Self { sizes: None, panels_and_strengths: Mutex::new((vec![PanelTerms::BLANK; panels], vec![f32::MAX; depth])) }
    }

    /// For fixed point, judged by a `sample` panel.
    pub fn of_shorts(panels: usize, depth: usize, sample: &[f32]) -> Self {
        Self { sizes: Some(fixed::step_sizes(sample, depth)), ..Self::of_floats(panels, 0) }
    }

    /// Scales the panel with this `number` in place. False if fixed point would round it badly.
    ///
    /// # Safety
    /// For fixed point, the processor multiplies 16-bit numbers.
    pub unsafe fn scale<S: Simd>(&self, simd: S, number: usize, panel: &mut [f32], columns: usize) -> bool {
        let scaled = match &self.sizes {
            // SAFETY: the caller's promise.
            Some(sizes) => unsafe { fixed::fix_panel(simd, panel, sizes) }.map(|terms| (terms, Vec::new())),
            None => Some(scale_panel(simd, panel, columns)),
        };
        let Some((terms, strengths)) = scaled else { return false };
        let (panels, least) = &mut *self.panels_and_strengths.lock().expect("no other task has panicked");
        panels[number] = terms;
        if terms.may_pair {
            least.iter_mut().zip(strengths).for_each(|(least, own)| *least = least.min(own));
        }
        true
    }

    pub fn finish(self) -> Balance {
        let (panels, strengths) = self.panels_and_strengths.into_inner().expect("no task has panicked");
        Balance { panels, steps: self.sizes.map_or(Steps::Floats { strengths }, |sizes| Steps::Fixed { sizes }) }
    }
}
