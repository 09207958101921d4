//! Arithmetic on one element, with the meaning that Corten's reference loops give it. It never panics.

use libm::Libm;

/// A type that a tensor can hold.
pub trait Number: bytemuck::Pod + PartialOrd {
    const NAME: &str;

    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    fn sign(self) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Integers round toward zero, and give zero for a zero divisor.
    fn over(self, other: Self) -> Self;
    /// With the dividend's sign.
    fn remainder(self, other: Self) -> Self;
    /// With the divisor's sign.
    fn modulo(self, other: Self) -> Self;
    fn power(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// NaN if either is.
    #[inline(always)]
    fn least(self, other: Self) -> Self {
        if self <= other || self.is_nan() { self } else { other }
    }

    /// NaN if either is.
    #[inline(always)]
    fn most(self, other: Self) -> Self {
        if self >= other || self.is_nan() { self } else { other }
    }
}

macro_rules! methods {
    ($($name:ident($($operand:ident),+) $body:expr;)+) => {$(
        methods!(@one $name($($operand),+) $body);
    )+};
    (@one $name:ident($own:ident $(, $other:ident)?) $body:expr) => {
        #[inline(always)]
        fn $name(self $(, $other: Self)?) -> Self {
            let $own = self;
            $body
        }
    };
}

#[inline(always)]
fn is_negative<T: Number>(x: T) -> bool {
    x < T::zeroed()
}

macro_rules! integers {
    ($($integer:ident)+) => {$(
        impl Number for $integer {
            const NAME: &str = stringify!($integer);

            methods! {
                negated(x) x.wrapping_neg();
                magnitude(x) if is_negative(x) { x.wrapping_neg() } else { x };
                sign(x) Self::from(x > 0).wrapping_sub(is_negative(x).into());
                plus(a, b) a.wrapping_add(b);
                minus(a, b) a.wrapping_sub(b);
                times(a, b) a.wrapping_mul(b);
                over(a, b) if b == 0 { 0 } else { a.wrapping_div(b) };
                remainder(a, b) a.checked_rem(b).unwrap_or(0);
                modulo(a, b) match a.remainder(b) {
                    rest if rest != 0 && is_negative(rest) != is_negative(b) => rest + b,
                    rest => rest,
                };
                power(a, b) u32::try_from(i128::from(b))
                    .map_or_else(|_| libm::pow(a as f64, b as f64) as i128 as Self, |times| a.wrapping_pow(times));
            }
        }
    )+};
}

macro_rules! floats {
    ($($float:ident)+) => {$(
        impl Number for $float {
            const NAME: &str = stringify!($float);

            methods! {
                negated(x) -x;
                magnitude(x) x.abs();
                sign(x) if x == 0.0 { 0.0 } else { x.signum() };
                plus(a, b) a + b;
                minus(a, b) a - b;
                times(a, b) a * b;
                over(a, b) a / b;
                remainder(a, b) Libm::<Self>::fmod(a, b);
                modulo(a, b) match a.remainder(b) {
                    rest if rest != 0.0 && is_negative(rest) != is_negative(b) => rest + b,
                    rest => rest.copysign(b),
                };
                power(a, b) Libm::<Self>::pow(a, b);
            }
        }
    )+};
}

integers!(u8 i8 u16 i16 u32 i32 u64 i64);
floats!(f32 f64);
