//! Joins values that several threads of a block hold.

use corten_ir::{Binary, DType};

use super::scalar::binary;
use crate::lang::{Array, Operation, Val, barrier, target, thread};

/// `members` threads whose numbers are `stride` apart, in a block of `block`. The first two are powers of two.
#[derive(Clone, Copy)]
pub struct Team {
    pub members: usize,
    pub stride: usize,
    pub block: usize,
}

impl Team {
    /// The thread's number in its team.
    pub fn member(self) -> Val {
        thread() / self.stride % self.members
    }

    /// Gives every member each of `values` folded over the team, always in the same order. All of the block calls it.
    pub fn combine(self, op: Binary, values: &[Val]) -> Vec<Val> {
        if self.members == 1 {
            return values.to_vec();
        }
        let subgroup = target().subgroup;
        let can_shuffle = self.stride < subgroup && self.block.is_multiple_of(subgroup) && values[0].dtype.size() == 4;
        let (joined, values): (usize, Vec<Val>) = if can_shuffle {
            (2, values.iter().map(|&value| binary(op, value, value.apply(Operation::Shuffle(self.stride)))).collect())
        } else {
            let team = Self { members: self.members.min(16), ..self };
            (team.members, team.through_memory(op, values))
        };
        Self { members: self.members / joined, stride: self.stride * joined, ..self }.combine(op, &values)
    }

    fn through_memory(self, op: Binary, values: &[Val]) -> Vec<Val> {
        let dtype: DType = values[0].dtype;
        let (shared, first) = (Array::shared(dtype, self.block * values.len()), thread() - self.member() * self.stride);
        values.iter().enumerate().for_each(|(at, &value)| shared.store(thread() + at * self.block, &[value]));
        barrier();
        let fold = |at: usize| {
            let of = |member: usize| shared.load_run(first + at * self.block + member * self.stride, 1)[0];
            (1..self.members).fold(of(0), |total, member| binary(op, total, of(member)))
        };
        let totals = (0..values.len()).map(fold).collect();
        barrier();
        totals
    }
}
