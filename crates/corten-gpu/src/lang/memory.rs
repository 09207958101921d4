//! Arrays in global and shared memory.

use corten_ir::DType;

use super::tracer::{Memo, emit, with};
use super::{Parameter, Statement, Val, computed_as, nvidia, target};
use crate::limits::OVERHANG;

/// The widest access, and the alignment of every array.
const VECTOR_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// Never changes.
    Weights,
    /// Written by an earlier kernel.
    Input,
    /// Written by this kernel.
    Output,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Array {
    pub space: Space,
    /// The number of its parameter, or its offset in bytes in shared memory.
    pub place: usize,
    pub dtype: DType,
}

impl Array {
    pub fn global(parameter: Parameter, space: Space, dtype: DType) -> Self {
        Self { space, place: with(|tracer| tracer.parameter(parameter)), dtype }
    }

    pub fn shared(dtype: DType, len: usize) -> Self {
        with(|tracer| {
            let array = Self { space: Space::Shared, place: tracer.shared_bytes, dtype };
            tracer.shared_bytes += (len * dtype.size()).next_multiple_of(VECTOR_BYTES);
            tracer.shared.push((Self { dtype: array.stored_as(), ..array }, len));
            array
        })
    }

    fn stored_as(self) -> DType {
        if self.dtype == DType::Bool { DType::U8 } else { self.dtype }
    }

    /// How many elements from `index` on lie in one aligned vector, whatever its register holds.
    fn lanes(self, index: Val) -> usize {
        (VECTOR_BYTES / self.dtype.size()).min(1 << index.zeros().min(4))
    }

    /// The element at `index`, in the type that it is computed in; zero unless `guard` holds.
    pub fn load(self, index: Val, guard: Val) -> Val {
        let lanes = self.lanes(index.base());
        let lane = index.bits as usize % lanes;
        self.widen(self.load_vector(index.offset(lane.wrapping_neg()), lanes, guard)[lane])
    }

    /// Consecutive elements.
    pub fn load_run(self, index: Val, len: usize) -> Vec<Val> {
        let lanes = self.lanes(index);
        let vectors = (0..len).step_by(lanes).flat_map(|at| self.load_vector(index + at, lanes, Val::TRUE));
        vectors.take(len).map(|element| self.widen(element)).collect()
    }

    fn widen(self, element: Val) -> Val {
        element.cast(computed_as(self.stored_as())).cast(computed_as(self.dtype))
    }

    /// Elements that nothing reads are dropped in the end, so a vector may reach past the array.
    fn load_vector(self, index: Val, lanes: usize, guard: Val) -> Vec<Val> {
        let (array, index) = (Self { dtype: self.stored_as(), ..self }, addressable(index));
        with(|tracer| {
            let is_ready = self.space == Space::Weights || tracer.has_inputs || self.space == Space::Shared;
            let is_fixed = matches!(self.space, Space::Weights | Space::Input);
            assert!(is_ready || tracer.rehearsing, "a template reads before `await_inputs`");
            if guard == Val::FALSE {
                return vec![Val::zero(array.dtype); lanes];
            }
            let memo = Memo::Load(array, index, guard);
            let known = tracer.memos.get(&memo).map(|&at| &tracer.body[at]);
            if let Some(Statement::Load { to, .. }) = known.filter(|_| is_fixed)
                && to.len() >= lanes
            {
                return to[..lanes].iter().map(|&register| register.into()).collect();
            }
            let to: Vec<_> = (0..lanes).map(|_| tracer.register(array.dtype, 0)).collect();
            if is_ready && is_fixed {
                tracer.memos.insert(memo, tracer.body.len());
            }
            tracer.body.push(Statement::Load { to: to.clone(), array, index, guard });
            to.into_iter().map(Val::from).collect()
        })
    }

    /// Writes `values` from `index` on, each where its guard holds.
    pub fn store_guarded(self, index: Val, values: &[Val], guards: &[Val]) {
        let array = Self { dtype: self.stored_as(), ..self };
        let in_pairs = self.dtype.is_half() && target().has_mma();
        let widest = if self.dtype.size() < 4 && !in_pairs { 4 } else { VECTOR_BYTES };
        let mut at = 0;
        while at < values.len() {
            let (index, guard) = (index + at, guards[at]);
            let alike = guards[at..].iter().take_while(|&&other| other == guard).count();
            let run = &values[at..][..self.lanes(index).min(1 << alike.ilog2()).min(widest)];
            let narrow = |value: &Val| value.cast(computed_as(array.dtype)).cast(array.dtype).settled();
            let values = match in_pairs && run.len() > 1 {
                true => nvidia::words(self.dtype, run),
                false => run.iter().map(narrow).collect(),
            };
            if guard != Val::FALSE {
                emit(Statement::Store { values, array, index: addressable(index), guard });
            }
            at += run.len();
        }
    }

    pub fn store(self, index: Val, values: &[Val]) {
        self.store_guarded(index, values, &vec![Val::TRUE; values.len()]);
    }
}

/// Printers widen an index's register and its constant apart, as signed numbers. The register of an index in bounds
/// stays below 2³¹ only if the constant does not take much off.
fn addressable(index: Val) -> Val {
    if i64::from(index.bits as i32) < -OVERHANG { index.settled() } else { index }
}
