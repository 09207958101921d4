//! Division of whole numbers.

use corten_ir::{Binary, DType, Formula, Math, Value};

/// `a / b` rounded down, for integers of type `dtype`. No step of it overflows where the result does not.
pub fn floored_quotient(a: Value, b: Value, dtype: DType) -> Formula {
    let was_rounded_up = !a.combine(Binary::Rem, b).equals(a.combine(Binary::Mod, b));
    a / b - was_rounded_up.to(dtype)
}
