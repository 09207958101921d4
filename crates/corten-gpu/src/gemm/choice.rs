//! The ways to compute a product, what each is likely to cost, and the steps that it takes.

use std::sync::Arc;

use corten_ir::{Dim, Result};
use serde::{Deserialize, Serialize};

use super::problem::{ADDEND, LEFT, Problem, RESULT, RIGHT};
use crate::Gpu;
use crate::kernels::Jobs;
use crate::lang::Manner;
use crate::limits::{MOST_ELEMENTS, Shapes};
use crate::program::Steps;
use crate::step::{Slot, Step};
use crate::target::Target;
use crate::templates::map::Map;
use crate::templates::product::Tiling;
use crate::templates::{Context, Template, ranked};

const MOST_PARTIAL_SUMS: usize = 16 << 20;
const SHORTEST_PART: usize = 32;

/// A way to compute a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Choice {
    pub tiling: Tiling,
    /// So many blocks share out the depth of a tile. A second kernel adds up their sums, always in the same order.
    pub parts: usize,
    /// A factor whose lines are not aligned is copied first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub aligns: bool,
}

impl Problem {
    /// The elements that aligning would copy, if that is any use.
    fn to_align(&self, target: &Target) -> Option<usize> {
        let count = |(copy, _): (Map, _)| copy.shape.iter().product::<Dim>().evaluate(&self.symbols(1));
        let is_of_use = self.class.dtype.is_half() && target.has_wgmma();
        let count: i64 =
            [LEFT, RIGHT].into_iter().filter(|_| is_of_use).filter_map(|factor| self.aligned(factor)).map(count).sum();
        (1..=MOST_ELEMENTS).contains(&count).then_some(count as usize)
    }

    fn can_split(&self, parts: usize) -> bool {
        let sums = self.gemm.shape().iter().product::<usize>().saturating_mul(parts);
        parts == 1 || ((2..=self.gemm.depth / SHORTEST_PART).contains(&parts) && sums <= MOST_PARTIAL_SUMS)
    }

    pub fn admits(&self, &Choice { tiling, parts, aligns }: &Choice, target: &Target) -> bool {
        let context = Context { target, symbols: &self.symbols(parts), decisive: None };
        let can_align = !aligns || (parts == 1 && self.to_align(target).is_some());
        can_align && self.can_split(parts) && self.product(parts > 1, aligns, target).admits(&tiling, &context)
    }

    /// The ways worth trying, the most promising first.
    pub fn choices(&self, target: &Target) -> Vec<Choice> {
        let (tasks, mut priced) = ([false, true].map(|is_split| self.product(is_split, false, target)), Vec::new());
        let splits = [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 256];
        for parts in splits.into_iter().filter(|&parts| self.can_split(parts)) {
            let (task, symbols) = (&tasks[usize::from(parts > 1)], self.symbols(parts));
            let (context, sums) = (
                Context { target, symbols: &symbols, decisive: None },
                self.gemm.shape().iter().product::<usize>() * parts,
            );
            let adding_up = if parts > 1 { 4300.0 + 0.4 * (sums / target.units) as f64 } else { 0.0 };
            let price = |(tiling, cycles)| (Choice { tiling, parts, aligns: false }, cycles + adding_up);
            priced.extend(task.priced_tilings(&context).into_iter().map(price));
        }
        if let Some(count) = self.to_align(target) {
            let (copying, context) = (
                2500.0 + 0.4 * (count / target.units) as f64,
                Context { target, symbols: &self.symbols(1), decisive: None },
            );
            let price = |(tiling, cycles)| (Choice { tiling, parts: 1, aligns: true }, cycles + copying);
            priced.extend(self.product(false, true, target).priced_tilings(&context).into_iter().map(price));
        }
        ranked(priced, |&(_, cycles)| cycles).into_iter().map(|(choice, _)| choice).collect()
    }

    /// The ports are the factors, then any addend, then the result.
    pub fn steps(&self, gpu: &Gpu, jobs: &mut Jobs, &Choice { tiling, parts, aligns }: &Choice) -> Result<Steps> {
        let (target, symbols) = (&gpu.target(), &self.symbols(parts));
        let name = || format!("a product of {} × {} × {}", self.gemm.rows, self.gemm.columns, self.gemm.depth);
        let ports = [LEFT, RIGHT, ADDEND, if self.class.has_addend { RESULT } else { ADDEND }];
        let sums = Slot::Temporary(if parts > 1 { self.partial_bytes() } else { Dim::ZERO });
        let (mut slots, mut kernels): (Vec<Slot>, _) =
            (ports.into_iter().map(Slot::Port).chain([sums]).collect(), Vec::new());
        for copy in [LEFT, RIGHT].into_iter().filter(|_| aligns).map(|factor| self.aligned(factor)) {
            let count = copy.as_ref().map_or(Dim::ZERO, |(copy, _)| copy.shape.iter().product());
            slots.push(Slot::Temporary(count * self.class.dtype.size()));
            if let Some((copy, _)) = copy {
                let tiling = copy.tilings(&Context { target, symbols, decisive: None }).remove(0);
                kernels.push(jobs.kernel(&Arc::new(copy), &tiling, Manner::default(), name())?);
            }
        }
        kernels.push(jobs.kernel(
            &Arc::new(self.product(parts > 1, aligns, target)),
            &tiling,
            Manner::default(),
            name(),
        )?);
        if parts > 1 {
            let (total, tiling) = self.total(parts, target);
            kernels.push(jobs.kernel(&Arc::new(total), &tiling, Manner::default(), name())?);
        }
        let steps = kernels.into_iter().map(|kernel| Step::new((0..slots.len()).collect(), kernel)).collect();
        let result = (self.class.dtype, (0..3).map(|at| self.dim(at)).collect());
        Ok(Steps::new(gpu, slots, steps, vec![result], Shapes::default()))
    }
}
