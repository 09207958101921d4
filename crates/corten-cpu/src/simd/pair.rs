//! Two vectors that act as one of twice the width.
//!
//! A function such as `exp` is one long chain of dependent instructions. Computed on a pair, two chains are issued
//! step by step together, which hides their latency better than the processor's reordering can.

use super::Vector;
use crate::ptr::Ptr;

#[derive(Clone, Copy)]
pub(crate) struct Pair<V>(pub V, pub V);

pub(crate) type Quad<V> = Pair<Pair<V>>;

impl<V> Quad<V> {
    #[inline(always)]
    pub fn of([a, b, c, d]: [V; 4]) -> Self {
        Pair(Pair(a, b), Pair(c, d))
    }

    #[inline(always)]
    pub fn split(self) -> [V; 4] {
        [self.0.0, self.0.1, self.1.0, self.1.1]
    }
}

/// Defines methods that apply themselves to each half.
macro_rules! halves {
    ($($name:ident($($other:ident),*) -> $result:ty;)+) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> $result {
            Pair(self.0.$name($($other.0),*), self.1.$name($($other.1),*))
        }
    )+};
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        impl<V: Vector> std::ops::$operator for Pair<V> {
            type Output = Self;

            halves! { $method(other) -> Self; }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Vector> Pair<V> {
    const HALF: usize = size_of::<V>() / size_of::<f32>();
}

impl<V: Vector> Vector for Pair<V> {
    type Mask = Pair<V::Mask>;

    halves! {
        mul_add(factor, addend) -> Self;
        min(other) -> Self;
        max(other) -> Self;
        min_or_nan(other) -> Self;
        max_or_nan(other) -> Self;
        abs() -> Self;
        flip_sign(sign) -> Self;
        sqrt() -> Self;
        round() -> Self;
        floor() -> Self;
        fraction() -> Self;
        scale(exponent) -> Self;
        exponent() -> Self;
        less(other) -> Self::Mask;
        less_or_equal(other) -> Self::Mask;
        equal(other) -> Self::Mask;
    }

    #[inline(always)]
    fn like(self, value: f32) -> Self {
        Pair(self.0.like(value), self.0.like(value))
    }

    #[inline(always)]
    fn clamp(self, low: f32, high: f32) -> Self {
        Pair(self.0.clamp(low, high), self.1.clamp(low, high))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        Pair(V::select(mask.0, if_true.0, if_false.0), V::select(mask.1, if_true.1, if_false.1))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let ((a, b), (c, d)) = (self.0.interleave(other.0), self.1.interleave(other.1));
        (Pair(a, b), Pair(c, d))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0 + self.1).sum()
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller's promise.
        unsafe {
            self.0.store(to);
            self.1.store(to.add(Self::HALF));
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            self.0.store_first(to, count.min(Self::HALF));
            if count > Self::HALF {
                self.1.store_first(to.add(Self::HALF), count - Self::HALF);
            }
        }
    }
}
