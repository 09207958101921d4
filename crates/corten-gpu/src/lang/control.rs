//! Variables, branches, loops and waiting.

use corten_ir::DType;

use super::tracer::{Memo, emit, with};
use super::{Operand, Operation, Register, Statement, Val, index};

/// A register that can change.
#[derive(Clone, Copy)]
pub struct Var(pub(super) Register);

impl Var {
    pub fn new(first: Val) -> Self {
        Self::declare(first.dtype, Some(first.settled()), 0)
    }

    /// A variable that an instruction will write before anything reads it.
    pub fn unset(dtype: DType) -> Self {
        Self::declare(dtype, None, 0)
    }

    fn declare(dtype: DType, first: Option<Val>, zeros: u32) -> Self {
        let register = with(|tracer| tracer.register(dtype, zeros));
        emit(Statement::Declare(register, first));
        Self(register)
    }

    pub fn get(self) -> Val {
        with(|tracer| {
            let copy = tracer.register(self.0.dtype, tracer.registers[self.0.number as usize].0);
            tracer.body.push(Statement::Let(copy, Operation::Copy, vec![self.0.into()]));
            copy.into()
        })
    }

    pub fn set(self, value: impl Operand) {
        emit(Statement::Set(self.0, value.typed(self.0.dtype).settled()));
    }

    pub fn update(self, change: impl FnOnce(Val) -> Val) {
        self.set(change(self.get()));
    }
}

fn scope(opening: Option<Statement>, body: impl FnOnce(), closing: Statement) {
    let Some(start) = with(|tracer| (!tracer.rehearsing).then_some(tracer.body.len())) else { return };
    opening.into_iter().for_each(emit);
    body();
    emit(closing);
    with(|tracer| tracer.memos.retain(|_, at| *at < start));
}

pub fn when(condition: Val, body: impl FnOnce()) {
    match condition {
        Val::TRUE => body(),
        Val::FALSE => {}
        _ => scope(Some(Statement::If(condition)), body, Statement::End),
    }
}

/// As [`when`], unless this very condition has been dealt with. Loads do not move past a branch, so fewer are faster.
pub fn once_when(condition: Val, body: impl FnOnce()) {
    let is_new = with(|tracer| !tracer.rehearsing && !tracer.memos.contains_key(&Memo::Branch(condition)));
    if is_new {
        let start = with(|tracer| tracer.body.len());
        when(condition, body);
        with(|tracer| tracer.memos.insert(Memo::Branch(condition), start));
    }
}

pub fn branch(condition: Val, if_true: impl FnOnce(), if_false: impl FnOnce()) {
    scope(Some(Statement::If(condition)), if_true, Statement::Else);
    scope(None, if_false, Statement::End);
}

/// Runs `body` on `start`, `start + step` and so on below `end`. No compiler unrolls it: templates do that in Rust.
pub fn repeat(start: impl Operand, end: impl Operand, step: impl Operand, body: impl FnOnce(Val)) {
    let (start, end, step) = (index(start), index(end), index(step));
    if [start, end, step].iter().all(|bound| bound.register.is_none()) && start.bits + step.bits >= end.bits {
        return when(start.below(end), || body(start));
    }
    let counter = Var::declare(DType::U32, Some(start.settled()), start.zeros().min(step.zeros()));
    let round = || {
        let now = counter.get();
        emit(Statement::BreakUnless(now.below(end)));
        body(now);
        counter.set(now + step);
    };
    scope(Some(Statement::Loop), round, Statement::End);
}

/// Waits for all threads of the block, and for what they wrote to shared memory.
pub fn barrier() {
    emit(Statement::Barrier);
}

/// Waits until the kernel before this one has ended. Until then only weights may be touched.
pub fn await_inputs() {
    emit(Statement::AwaitInputs);
    admit_next();
    with(|tracer| tracer.has_inputs |= !tracer.rehearsing);
}

/// Lets the next kernel start. [`await_inputs`] does, but that is too late in a kernel shorter than a launch.
pub fn admit_next() {
    emit(Statement::AdmitNext);
}

/// For one thread of each block to call.
pub fn prefetch_upcoming() {
    emit(Statement::PrefetchUpcoming);
}

/// Starts the loads that `later` will need, and does nothing else of it. Loads inside branches and loops stay where
/// they are, and so do all but those of weights before [`await_inputs`].
pub fn hoist_loads<T>(later: impl FnOnce() -> T) {
    let (start, was_rehearsing) = with(|tracer| (tracer.body.len(), std::mem::replace(&mut tracer.rehearsing, true)));
    later();
    with(|tracer| {
        tracer.rehearsing = was_rehearsing;
        // Whatever is computed from the loaded elements must be computed again, or it would wait for them here.
        let addresses = |memo: &Memo| matches!(memo, Memo::Load(..) | Memo::Let(_, DType::U32 | DType::Bool, _));
        let mut loaded = vec![false; tracer.registers.len()];
        let mut is_early = |statement: &Statement| match statement {
            Statement::Load { to, .. } => {
                to.iter().for_each(|register| loaded[register.number as usize] = true);
                true
            }
            Statement::Let(to, _, arguments) => {
                let mut registers = arguments.iter().filter_map(|argument| argument.register);
                loaded[to.number as usize] = registers.any(|register| loaded[register.number as usize]);
                !loaded[to.number as usize]
            }
            _ => true,
        };
        let early: Vec<bool> = tracer.body.iter().map(&mut is_early).collect();
        tracer.memos.retain(|memo, at| *at < start || (addresses(memo) && early[*at]));
    });
}
