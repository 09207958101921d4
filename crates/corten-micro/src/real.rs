//! Functions of floats. libm has the others under the same names.

use core::marker::PhantomData;

pub use libm::Libm;

pub struct Layers<T>(PhantomData<T>);

macro_rules! layers {
    ($($float:ident)+) => {$(
        impl Layers<$float> {
            pub fn sigmoid(x: $float) -> $float {
                1.0 / (1.0 + Libm::<$float>::exp(-x))
            }

            pub fn silu(x: $float) -> $float {
                x * Self::sigmoid(x)
            }

            pub fn gelu(x: $float) -> $float {
                0.5 * x * Libm::<$float>::erfc(-x * core::$float::consts::FRAC_1_SQRT_2)
            }

            pub fn gelu_tanh(x: $float) -> $float {
                use core::$float::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
                x * Self::sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x))
            }

            pub fn softmax(row: &mut [$float]) {
                let peak = row.iter().copied().fold($float::NEG_INFINITY, $float::max);
                row.iter_mut().for_each(|x| *x = Libm::<$float>::exp(*x - peak));
                let total: $float = row.iter().sum();
                row.iter_mut().for_each(|x| *x /= total);
            }

            pub fn norm(row: &mut [$float], centered: bool, epsilon: $float) {
                let count = row.len() as $float;
                let mean = if centered { row.iter().sum::<$float>() / count } else { 0.0 };
                let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<$float>() / count;
                let spread = Libm::<$float>::sqrt(variance + epsilon);
                row.iter_mut().for_each(|x| *x = (*x - mean) / spread);
            }
        }
    )+};
}

layers!(f32 f64);
