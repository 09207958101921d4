//! The only way to ask about a [`Dim`]: each answer becomes a condition under which the plan stays valid.

use alloc::collections::BTreeSet;
use alloc::rc::Rc;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::RefCell;

use serde::{Deserialize, Serialize};

use crate::Dim;
use crate::polynomial::Polynomial;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Question {
    IsZero,
    IsNegative,
}

impl Question {
    fn answer(self, value: i64) -> bool {
        match self {
            Self::IsZero => value == 0,
            Self::IsNegative => value < 0,
        }
    }
}

/// A question that lowering asked, and the answer that it relied on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Guard {
    formula: Arc<Polynomial>,
    question: Question,
    answer: bool,
}

impl Guard {
    pub fn holds(&self, symbols: &[i64]) -> bool {
        self.question.answer(self.formula.evaluate(symbols)) == self.answer
    }

    /// How many leading symbols must be known to check this.
    pub fn symbols_needed(&self) -> usize {
        self.formula.symbols_needed()
    }
}

/// The guards of one plan. Clones share them, so every graph made on the way to the plan adds to one set.
#[derive(Clone, Default)]
pub struct Guards(Rc<RefCell<BTreeSet<Guard>>>);

impl Guards {
    fn ask(&self, question: Question, about: Dim) -> bool {
        let answer = question.answer(about.value);
        if let Some(formula) = about.formula {
            self.0.borrow_mut().insert(Guard { formula, question, answer });
        }
        answer
    }

    pub fn equal(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        self.ask(Question::IsZero, a.into() - b)
    }

    pub fn less(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> bool {
        let (a, b) = (a.into(), b.into());
        // Files write "to the end" as the largest integers; no size comes near them, and subtracting could overflow.
        let extreme = |dim: &Dim| dim.as_fixed().is_some_and(|value| value.unsigned_abs() >= 1 << 62);
        if extreme(&a) || extreme(&b) { a.value < b.value } else { self.ask(Question::IsNegative, a - b) }
    }

    pub fn min(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Dim {
        let (a, b) = (a.into(), b.into());
        if self.less(&b, &a) { b } else { a }
    }

    pub fn max(&self, a: impl Into<Dim>, b: impl Into<Dim>) -> Dim {
        let (a, b) = (a.into(), b.into());
        if self.less(&a, &b) { b } else { a }
    }

    pub fn same_shape(&self, a: &[Dim], b: &[Dim]) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| self.equal(a, b))
    }

    /// The value itself. The plan then serves only calls in which it is the same.
    pub fn pin(&self, dim: &Dim) -> i64 {
        self.equal(dim, dim.value);
        dim.value
    }

    /// Pins the sizes whose formulas, or whose product's, have grown long. A few operators can double a formula's length.
    pub(crate) fn tame(&self, sizes: &mut [Dim]) {
        let mut terms = 1;
        for size in sizes {
            match &size.formula {
                Some(formula)
                    if formula.length() > Polynomial::LONGEST || terms * formula.terms() > Polynomial::LONGEST =>
                {
                    *size = Dim::fixed(self.pin(size));
                }
                Some(formula) => terms *= formula.terms(),
                None => {}
            }
        }
    }

    pub(crate) fn extend(&self, guards: &[Guard]) {
        self.0.borrow_mut().extend(guards.iter().cloned());
    }

    pub fn to_vec(&self) -> Vec<Guard> {
        self.0.borrow().iter().cloned().collect()
    }
}
