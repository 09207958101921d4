//! Where an element lies in row-major order, as the digits of a number in mixed radix.
//!
//! A kernel and the tensors that it reads each split that number their own way. Digits that already agree cost nothing,
//! so most addresses come out without a division.

use corten_ir::{Dim, Layout};

use crate::lang::{Val, counts_to, index};

#[derive(Clone)]
pub struct Digit {
    pub value: Val,
    pub size: Dim,
    /// Where this is false, nothing that depends on the digit may be touched.
    pub inside: Val,
}

impl Digit {
    /// A digit that is known to be below `size`.
    pub fn new(value: Val, size: impl Into<Dim>) -> Self {
        Self { value, size: size.into(), inside: Val::TRUE }
    }

    pub fn checked(value: Val, size: impl Into<Dim>) -> Self {
        let size = size.into();
        Self { value, inside: value.below(&size), size }
    }

    /// A digit that is below `size` rounded up to a multiple of `tile`.
    pub fn tiled(value: Val, size: impl Into<Dim>, tile: usize) -> Self {
        let size = size.into();
        if size.known_factor().is_multiple_of(tile as u64) {
            Self::new(value, size)
        } else {
            Self::checked(value, size)
        }
    }

    /// A later element of the same tile.
    pub fn step(&self, by: usize) -> Self {
        let value = self.value + by;
        // The check of a constant may have been made and passed.
        let is_unchecked = self.inside == Val::TRUE && value.register.is_some();
        let inside = if is_unchecked { Val::TRUE } else { self.inside & value.below(&self.size) };
        Self { value, size: self.size.clone(), inside }
    }
}

pub fn all_inside(digits: &[Digit]) -> Val {
    digits.iter().fold(Val::TRUE, |all, digit| all & digit.inside)
}

/// The same position with one digit for each axis of `shape`.
pub fn regroup(digits: &[Digit], shape: &[Dim]) -> Vec<Digit> {
    let mut outer = digits.iter().filter(|digit| !digit.size.is(1)).rev();
    let (mut grouped, mut held) = (Vec::new(), Digit::new(index(0), 1));
    for (axis, size) in shape.iter().enumerate().rev() {
        let above: Dim = shape[..axis].iter().product();
        // Sizes may be equal by a guard and differ as formulas. Then nothing divides, and all the digits are joined.
        let rest = loop {
            let rest = if held.size == *size { Some(Dim::ONE) } else { held.size.exact_div(size) };
            if let Some(rest) = rest.filter(|_| size.is(1) || !above.is(1)) {
                break rest;
            }
            let Some(next) = outer.next() else { break above };
            let value = next.value * &held.size + held.value;
            held = Digit { value, size: &next.size * &held.size, inside: next.inside & held.inside };
        };
        if rest.is(1) {
            grouped.push(Digit { size: size.clone(), ..std::mem::replace(&mut held, Digit::new(index(0), 1)) });
        } else {
            counts_to(&held.size);
            let (high, low) = held.value.div_rem(size);
            grouped.push(Digit::new(low, size));
            held = Digit { value: high, size: rest, inside: held.inside };
        }
    }
    grouped.reverse();
    grouped
}

/// The position as one digit.
pub fn flatten(digits: &[Digit]) -> Digit {
    let count: Dim = digits.iter().map(|digit| &digit.size).product();
    counts_to(&count);
    regroup(digits, &[count]).remove(0)
}

/// Where a position of a view lies in the viewed tensor, which has `count` elements.
pub fn through(digits: &[Digit], layout: &Layout, count: &Dim) -> Vec<Digit> {
    let axes = regroup(digits, &layout.shape).into_iter().zip(&layout.strides);
    let axes: Vec<(Digit, &Dim)> = axes.filter(|(_, stride)| !stride.is(0)).collect();
    // A transposition or a broadcast only reorders the digits.
    let (mut reordered, mut unit) = (Vec::new(), Dim::ONE);
    while let Some((digit, _)) = axes.iter().find(|(digit, stride)| **stride == unit && !digit.size.is(1)) {
        unit = unit * &digit.size;
        reordered.insert(0, digit.clone());
    }
    if reordered.len() == axes.len() && unit == *count && layout.offset.is(0) {
        return reordered;
    }
    let value = axes.iter().fold(index(&layout.offset), |sum, (digit, stride)| sum + digit.value * *stride);
    let inside = axes.iter().fold(Val::TRUE, |all, (digit, _)| all & digit.inside);
    vec![Digit { value, size: count.clone(), inside }]
}

/// The position `lane` elements further along the last digit.
pub fn along_last(first: &[Digit], lane: usize) -> Vec<Digit> {
    let mut at = first.to_vec();
    at.last_mut().into_iter().for_each(|last| *last = last.step(lane));
    at
}
