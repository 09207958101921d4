//! A map that a kernel applies to its own result.
//!
//! A leading scale, bias, residual, clamp and leak are applied in registers, before the result is stored. Whatever follows is
//! interpreted on each block just after, while it is still in the nearest cache.

use corten_ir::{Binary, DType, Dim, Expr, Layout, Op, Result, Term, Value};

use super::Frame;
use super::fits::with_adjacent_columns;
use super::map::{Code, Plane};
use super::sink::Sink;
use crate::lowering::Lowering;
use crate::program::Operand;
use crate::ptr::Rows;
use crate::simd::Simd;

#[derive(Default)]
pub(super) struct Epilogue {
    /// Numbers of the step's operands.
    scale: Option<usize>,
    bias: Option<usize>,
    addend: Option<usize>,
    clamp: Option<(f32, f32)>,
    slopes: Option<usize>,
    /// The remaining code, and the operand and type of each of its inputs; operand 0 is the result so far.
    rest: Option<(Code, Vec<(usize, DType)>)>,
    summary: String,
}

/// A position in a result that is seen as `[groups, rows, columns]`.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub group: usize,
    pub row: usize,
    pub column: usize,
}

impl Epilogue {
    /// Puts the result before `operands`, and after them those of `map`, if it can be fused into `host`.
    ///
    /// `shape` is how the kernel sees its result, as `[groups, rows, columns]`; `arrange` gives it a layout so.
    pub fn fuse<S: Simd>(
        lowering: &mut Lowering<S>,
        host: Value,
        map: Option<Value>,
        arrange: impl Fn(&Layout) -> Option<Layout>,
        operands: &mut Vec<Operand>,
    ) -> Result<Self> {
        let graph = lowering.graph;
        let addressable = |&input: &Value| arrange(&graph.viewed(input).1).is_some();
        let fusable = map.and_then(|map| match &graph[map].op {
            Op::Map(expr) if graph[map].inputs.iter().all(addressable) && Code::compile(expr).is_some() => {
                Some((map, expr))
            }
            _ => None,
        });
        let mut epilogue = Self::default();
        if let Some((map, expr)) = fusable {
            // The operand behind each of the map's inputs. The result will be put in front of them.
            let mut numbers = Vec::new();
            for &input in &graph[map].inputs {
                numbers.push(if input == host { 0 } else { operands.len() + 1 });
                if input != host {
                    operands.push(lowering.operand_fitting(input, &arrange)?);
                }
            }
            let dtypes = graph[map].inputs.iter().map(|&input| graph.dtype(input));
            epilogue = Self::split(
                expr,
                matches!(graph[host].op, Op::Norm { .. }),
                numbers.into_iter().zip(dtypes).collect(),
                |number| &operands[number - 1].layout,
            );
        }
        let computed = fusable.map_or(host, |(map, _)| map);
        operands.insert(0, lowering.target(computed, |layout| with_adjacent_columns(&arrange(layout)?)));
        Ok(epilogue)
    }

    /// Sees a result as one group of rows as wide as its last axis.
    pub fn as_rows(guards: &corten_ir::Guards) -> impl Fn(&Layout) -> Option<Layout> {
        move |layout| {
            let (columns, outer) = layout.shape.split_last()?;
            layout.reshape(&[Dim::ONE, outer.iter().product(), columns.clone()], guards)
        }
    }

    /// Only a norm `may_scale`: products need the sink's scale for themselves.
    fn split<'a>(
        expr: &Expr,
        may_scale: bool,
        inputs: Vec<(usize, DType)>,
        layout: impl Fn(usize) -> &'a Layout,
    ) -> Self {
        let operand =
            |position: usize| if let Term::Input(number) = expr.term(position) { Some(inputs[number]) } else { None };
        let positions = || 0..expr.terms().len();
        let mut epilogue = Self { summary: expr.summary(), ..Self::default() };
        let mut current =
            positions().find(|&position| operand(position).is_some_and(|(number, _)| number == 0)).unwrap_or(0);
        loop {
            let users: Vec<usize> =
                positions().filter(|&user| expr.term(user).operands().any(|read| read == current)).collect();
            let (&[user], Some(Term::Binary(op, a, b))) = (&users[..], users.first().map(|&user| expr.term(user)))
            else {
                break;
            };
            let other = if a == current { b } else { a };
            let vectors =
                operand(other).filter(|&(number, _)| number != 0 && with_adjacent_columns(layout(number)).is_some());
            let limit = expr.constant(other).map(|limit| limit as f32).filter(|limit| !limit.is_nan());
            let untouched = epilogue.addend.is_none() && epilogue.clamp.is_none();
            let (low, high) = epilogue.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
            let is_first = untouched && epilogue.bias.is_none() && epilogue.scale.is_none();
            match (op, vectors, limit) {
                (Binary::Mul, Some((number, _)), _) if may_scale && is_first && layout(number).strides[1].is(0) => {
                    epilogue.scale = Some(number);
                }
                (Binary::Add, Some((number, _)), _)
                    if untouched && epilogue.bias.is_none() && layout(number).strides[1].is(0) =>
                {
                    epilogue.bias = Some(number);
                }
                (Binary::Add, Some((number, _)), _) if untouched => epilogue.addend = Some(number),
                (Binary::Max, _, Some(limit)) => epilogue.clamp = Some((low.max(limit), high.max(limit))),
                (Binary::Min, _, Some(limit)) => epilogue.clamp = Some((low.min(limit), high.min(limit))),
                _ => break,
            }
            current = user;
        }
        let is_per_column =
            |number: usize| layout(number).strides[1].is(0) && with_adjacent_columns(layout(number)).is_some();
        if let Some((slopes, leaked)) = leak(expr, current)
            && let Some((number, DType::F32)) =
                operand(slopes).filter(|&(number, _)| number != 0 && is_per_column(number))
        {
            (epilogue.slopes, current) = (Some(number), leaked);
        }
        if current != expr.result() {
            let (mut rest, mut moved, mut inputs) = (Expr::default(), Vec::new(), inputs.clone());
            let own = inputs.iter().position(|&(number, _)| number == 0).unwrap_or(0);
            for (position, &(term, dtype)) in expr.terms().iter().enumerate() {
                let term = if position == current { Term::Input(own) } else { term.map_operands(|read| moved[read]) };
                moved.push(rest.push(term, dtype));
            }
            inputs[own].1 = DType::F32;
            let code = Code::compile(&rest.ending_at(moved[expr.result()]))
                .expect("a part of the map compiles as the whole did");
            epilogue.rest = Some((code, inputs));
        }
        epilogue
    }

    pub fn describe(&self, kernel: impl std::fmt::Display) -> String {
        if self.summary.is_empty() { kernel.to_string() } else { format!("{kernel} + ({})", self.summary) }
    }

    /// A rough cost per vector of the interpreted part.
    pub fn cycles(&self) -> usize {
        self.rest.as_ref().map_or(0, |(code, _)| code.cycles())
    }

    pub fn has_rest(&self) -> bool {
        self.rest.is_some()
    }

    /// The residual is read just before the result is stored, and by nothing later.
    pub fn may_overwrite(&self, operand: usize) -> bool {
        self.addend == Some(operand) && self.rest.is_none()
    }

    #[inline]
    fn plane(frame: &Frame, operand: usize, dtype: DType, corner: Corner) -> Plane {
        let [groups, down, across] = frame.strides(operand);
        let whole = Plane { start: frame.first_byte(operand, dtype.size()), dtype, down, across };
        whole.moved(corner.group as isize * groups).from(corner.row, corner.column)
    }

    #[inline]
    fn rows(frame: &Frame, operand: usize, corner: Corner) -> Rows {
        let plane = Self::plane(frame, operand, DType::F32, corner);
        Rows { start: plane.start.cast(), stride: plane.down }
    }

    /// How to store sums from `corner` on.
    #[inline]
    pub fn sink(&self, frame: &Frame, corner: Corner) -> Sink {
        Sink {
            result: Self::rows(frame, 0, corner),
            scale: self.scale.map(|scale| Self::rows(frame, scale, corner).start),
            bias: self.bias.map(|bias| Self::rows(frame, bias, corner).start),
            addend: self.addend.map(|addend| Self::rows(frame, addend, corner)),
            clamp: self.clamp,
            slopes: self.slopes.map(|slopes| Self::rows(frame, slopes, corner).start),
            distant: [None; 2],
        }
    }

    /// The first operands that are as large as the result, from `corner` on.
    #[inline]
    pub fn streams(&self, frame: &Frame, corner: Corner) -> [Option<Rows>; 2] {
        let others = self.rest.iter().flat_map(|(_, inputs)| inputs).filter(|&&(operand, dtype)| {
            operand > 0 && dtype == DType::F32 && matches!(frame.strides(operand), [_, 1..=isize::MAX, 1])
        });
        let mut operands = self.addend.into_iter().chain(others.map(|&(operand, _)| operand));
        [(); 2].map(|()| operands.next().map(|operand| Self::rows(frame, operand, corner)))
    }

    /// Applies the interpreted part to `result`, which holds `rows` by `columns` stored sums from `corner` on.
    ///
    /// # Safety
    /// The block lies inside the step's result, and this thread alone is working on it.
    #[inline]
    pub unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        frame: &Frame,
        corner: Corner,
        result: Rows,
        rows: usize,
        columns: usize,
    ) {
        let Some((code, inputs)) = &self.rest else { return };
        let input = |number: usize| match inputs[number] {
            (0, _) => Plane::of(result),
            (operand, dtype) => Self::plane(frame, operand, dtype, corner),
        };
        // SAFETY: the caller's promise; every operand has the result's shape.
        unsafe { code.run(simd, input, result, rows, columns) }
    }
}

/// The terms `slope` and `if x < 0 { x * slope } else { x }`, if nothing else reads `x`.
fn leak(expr: &Expr, x: usize) -> Option<(usize, usize)> {
    let users = (0..expr.terms().len()).filter(|&user| expr.term(user).operands().any(|read| read == x));
    let [_, _, leaked] = users.collect::<Vec<_>>()[..] else { return None };
    let Term::Select(condition, product, kept) = expr.term(leaked) else { return None };
    let (Term::Binary(Binary::Less, tested, zero), Term::Binary(Binary::Mul, a, b)) =
        (expr.term(condition), expr.term(product))
    else {
        return None;
    };
    let is_private =
        |term: usize| expr.terms().iter().filter(|(user, _)| user.operands().any(|read| read == term)).count() == 1;
    let is_leak = [kept, tested] == [x; 2] && expr.constant(zero) == Some(0.0) && (a == x || b == x);
    (is_leak && is_private(condition) && is_private(product)).then_some((if a == x { b } else { a }, leaked))
}
