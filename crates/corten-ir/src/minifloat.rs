//! Floats of eight bits or fewer.

use crate::DType;

/// Which bit patterns are not numbers.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    None,
    /// The largest exponent holds infinity and NaN.
    Ieee,
    /// The largest magnitude is NaN.
    AllOnes,
    /// Negative zero is NaN.
    NegativeZero,
}

/// A sign, an exponent and a mantissa. Without a mantissa there is no sign and no zero either.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent: i32,
    mantissa: i32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    pub const fn of(dtype: DType) -> Option<Self> {
        let (exponent, mantissa, bias, specials) = match dtype {
            DType::F8E4M3 => (4, 3, 7, Specials::AllOnes),
            DType::F8E4M3Uz => (4, 3, 8, Specials::NegativeZero),
            DType::F8E5M2 => (5, 2, 15, Specials::Ieee),
            DType::F8E5M2Uz => (5, 2, 16, Specials::NegativeZero),
            DType::F8E8M0 => (8, 0, 127, Specials::AllOnes),
            DType::F6E2M3 => (2, 3, 1, Specials::None),
            DType::F6E3M2 => (3, 2, 3, Specials::None),
            DType::F4E2M1 => (2, 1, 1, Specials::None),
            _ => return None,
        };
        Some(Self { exponent, mantissa, bias, specials })
    }

    fn sign_bit(self) -> i32 {
        1 << (self.exponent + self.mantissa)
    }

    /// The bits of the largest finite value.
    fn top(self) -> i32 {
        match self.specials {
            Specials::Ieee => self.sign_bit() - (1 << self.mantissa) - 1,
            Specials::AllOnes => self.sign_bit() - 2,
            Specials::None | Specials::NegativeZero => self.sign_bit() - 1,
        }
    }

    pub fn largest(self) -> f64 {
        self.decode(self.top() as u8)
    }

    pub fn decode(self, bits: u8) -> f64 {
        let (negative, magnitude) = (i32::from(bits) & self.sign_bit() != 0, i32::from(bits) % self.sign_bit());
        let (exponent, fraction) = (magnitude >> self.mantissa, magnitude % (1 << self.mantissa));
        let value = match self.specials {
            Specials::NegativeZero if negative && magnitude == 0 => f64::NAN,
            Specials::Ieee if magnitude == self.top() + 1 => f64::INFINITY,
            _ if magnitude > self.top() => f64::NAN,
            _ if exponent == 0 && self.mantissa > 0 => libm::ldexp(fraction.into(), 1 - self.bias - self.mantissa),
            _ => libm::ldexp((fraction + (1 << self.mantissa)).into(), exponent - self.bias - self.mantissa),
        };
        if negative { -value } else { value }
    }

    /// Rounds halves to even. What is too large becomes infinity, or else NaN, or else the largest value.
    pub fn encode(self, value: f64) -> u8 {
        let least_normal = i32::from(self.mantissa > 0);
        let exponent = (libm::ilogb(value).saturating_add(self.bias)).clamp(least_normal, 1 << self.exponent);
        let steps = libm::rint(libm::ldexp(value.abs(), self.bias + self.mantissa - exponent)) as i32;
        let magnitude = ((exponent - 1) << self.mantissa).saturating_add(steps).max(0);
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let is_number = !value.is_nan() && magnitude <= self.top() && (self.mantissa > 0 || value > 0.0);
        (match self.specials {
            Specials::NegativeZero if !is_number => self.sign_bit(),
            Specials::NegativeZero if magnitude == 0 => 0,
            _ if is_number => sign | magnitude,
            Specials::None if value.is_nan() => self.sign_bit() - sign,
            Specials::None => sign | self.top(),
            Specials::Ieee if value.is_nan() => sign | (self.sign_bit() - 1),
            _ => sign | (self.top() + 1),
        }) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_survives_a_round_trip() {
        for format in DType::ALL.iter().filter_map(|&dtype| Minifloat::of(dtype)) {
            let patterns = (0..(2 * format.sign_bit()).min(256)).map(|bits| bits as u8);
            for bits in patterns.filter(|&bits| !format.decode(bits).is_nan()) {
                assert_eq!(format.encode(format.decode(bits)), bits);
            }
        }
    }

    #[test]
    fn largest_values_are_the_published_ones() {
        let types = [DType::F8E4M3, DType::F8E4M3Uz, DType::F8E5M2, DType::F8E5M2Uz, DType::F6E3M2, DType::F4E2M1];
        assert_eq!(types.map(DType::largest), [448.0, 240.0, 57344.0, 57344.0, 28.0, 6.0]);
    }
}
