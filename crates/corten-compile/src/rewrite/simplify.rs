//! Simplifies a scalar expression, and finds GELU and SiLU in it however their factors are grouped.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use corten_ir::{Binary, DType, Expr, Scalar, Term, Unary};

pub(super) fn simplify(expr: &Expr) -> Expr {
    let (mut simple, mut moved) = (Expr::default(), Vec::new());
    for &(term, dtype) in expr.terms() {
        let position = simple.push(term.map_operands(|operand| moved[operand]), dtype);
        let better = if dtype.is_float() {
            small_power(&mut simple, position)
                .or_else(|| activation(&mut simple, position))
                .or_else(|| leaky(&mut simple, position))
        } else {
            None
        };
        moved.push(better.unwrap_or(position));
    }
    simple.ending_at(moved[expr.result()])
}

fn small_power(expr: &mut Expr, position: usize) -> Option<usize> {
    let (Term::Binary(Binary::Pow, x, exponent), dtype) = expr.terms()[position] else { return None };
    let times_x = |expr: &mut Expr, y| expr.push(Term::Binary(Binary::Mul, y, x), dtype);
    match expr.constant(exponent)? {
        0.5 => Some(expr.push(Term::Unary(Unary::Sqrt, x), dtype)),
        2.0 => Some(times_x(expr, x)),
        3.0 => Some([(); 2].into_iter().fold(x, |power, ()| times_x(expr, power))),
        // A narrower type would round the square.
        4.0 if dtype.size() >= 4 => Some(times_x(expr, x)).map(|y| expr.push(Term::Binary(Binary::Mul, y, y), dtype)),
        -1.0 => {
            let one = expr.push(Term::Constant(1.0.into()), dtype);
            Some(expr.push(Term::Binary(Binary::Div, one, x), dtype))
        }
        _ => None,
    }
}

/// `if x < 0 { x * slope } else { x }` as `max(x * slope, x)`, which needs no branch and one value fewer.
fn leaky(expr: &mut Expr, position: usize) -> Option<usize> {
    let (Term::Select(condition, leaked, x), dtype) = expr.terms()[position] else { return None };
    let is_negative = matches!(expr.term(condition), Term::Binary(Binary::Less, a, zero) if a == x && expr.constant(zero) == Some(0.0));
    let Product { coefficient, factors } = Product::of(expr, leaked);
    let is_leaky = is_negative && factors == [x] && coefficient > 0.0 && coefficient <= 1.0;
    is_leaky.then(|| expr.push(Term::Binary(Binary::Max, leaked, x), dtype))
}

/// A constant times some terms, none of which is a product.
struct Product {
    coefficient: f64,
    factors: Vec<usize>,
}

impl Product {
    /// Squaring doubles the factors, so the search is bounded.
    const DEEPEST: usize = 5;

    fn of(expr: &Expr, position: usize) -> Self {
        let mut product = Self { coefficient: 1.0, factors: Vec::new() };
        product.gather(expr, position, Self::DEEPEST);
        product
    }

    fn gather(&mut self, expr: &Expr, position: usize, depth: usize) {
        match expr.term(position) {
            Term::Constant(constant) => self.coefficient *= constant.float(),
            Term::Binary(Binary::Mul, a, b) if depth > 0 => {
                [a, b].into_iter().for_each(|x| self.gather(expr, x, depth - 1))
            }
            Term::Binary(Binary::Div, a, b)
                if depth > 0
                    && let Some(divisor) = expr.constant(b) =>
            {
                self.coefficient /= divisor;
                self.gather(expr, a, depth - 1);
            }
            _ => self.factors.push(position),
        }
    }
}

/// `x * gate(x)` as one activation, times whatever constant is left.
fn activation(expr: &mut Expr, position: usize) -> Option<usize> {
    let (product, dtype) = (Product::of(expr, position), expr.dtype(position));
    let (x, (op, gain)) = match product.factors[..] {
        [a, b] => [(a, b), (b, a)].into_iter().find_map(|(x, gate)| Some((x, match_gate(expr, gate, x)?)))?,
        // The last constant factor came after the gate.
        [only] if let Term::Unary(op @ (Unary::Gelu | Unary::GeluTanh), x) = expr.term(only) => (x, (op, 1.0)),
        _ => return None,
    };
    let activated = expr.push(Term::Unary(op, x), dtype);
    if product.coefficient * gain == 1.0 {
        return Some(activated);
    }
    let rest = expr.push(Term::Constant(Scalar::from(product.coefficient * gain).cast(dtype)), dtype);
    Some(expr.push(Term::Binary(Binary::Mul, activated, rest), dtype))
}

/// The activation `f` and the number `gain` for which `x * gate == gain * f(x)`.
fn match_gate(expr: &Expr, gate: usize, x: usize) -> Option<(Unary, f64)> {
    if expr.term(gate) == Term::Unary(Unary::Sigmoid, x) {
        return Some((Unary::Silu, 1.0));
    }
    let Term::Binary(Binary::Add, a, b) = expr.term(gate) else { return None };
    let (curve, _) = [(a, b), (b, a)].into_iter().find(|&(_, one)| expr.constant(one) == Some(1.0))?;
    let slope = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let (op, argument, expected) = match expr.term(curve) {
        Term::Unary(Unary::Erf, argument) => (Unary::Gelu, argument, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
        Term::Unary(Unary::Tanh, argument) => (Unary::GeluTanh, argument, [0.0, slope, 0.0, 0.044715 * slope]),
        _ => return None,
    };
    // Files round these constants to their own type.
    let tolerance = match expr.dtype(x) {
        DType::F64 => 1e-15,
        DType::F32 => 3e-7,
        _ => 1e-3,
    };
    let found = cubic(expr, argument, x, 2 * Product::DEEPEST)?;
    found
        .iter()
        .zip(expected)
        .all(|(found, expected)| (found - expected).abs() <= tolerance * expected)
        .then_some((op, 2.0))
}

/// The coefficients, lowest first, if the term at `position` is a polynomial in `x` of degree three at most.
fn cubic(expr: &Expr, position: usize, x: usize, depth: usize) -> Option<[f64; 4]> {
    if position == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    let Term::Binary(op, a, b) = expr.term(position) else { return Some([expr.constant(position)?, 0.0, 0.0, 0.0]) };
    let (a, b) = (cubic(expr, a, x, depth.checked_sub(1)?)?, cubic(expr, b, x, depth - 1)?);
    let degree = |coefficients: [f64; 4]| coefficients.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
    match op {
        Binary::Add => Some(std::array::from_fn(|power| a[power] + b[power])),
        Binary::Mul if degree(a) + degree(b) <= 3 => {
            Some(std::array::from_fn(|power| (0..=power).map(|i| a[i] * b[power - i]).sum()))
        }
        Binary::Div if degree(b) == 0 => Some(a.map(|coefficient| coefficient / b[0])),
        _ => None,
    }
}
