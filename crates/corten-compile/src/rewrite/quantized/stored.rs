//! Finds the bytes behind a dequantised value.

use corten_ir::{Binary, DType, Dim, Graph, Layout, Math, Op, Result, Scalar, Term, Value};

use crate::rewrite::matching::{Operand, binary, single};

/// `(codes - zero_points) * scales`. All have one shape; the first two have one type.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub codes: Value,
    pub zero_points: Value,
    pub scales: Option<Value>,
}

pub fn is_code(dtype: DType) -> bool {
    dtype.is_byte() || dtype == DType::I16
}

/// What `value` is the cast of.
pub(super) fn uncast(graph: &Graph, value: Value) -> Option<Value> {
    matches!(single(graph, value)?, (Term::Cast(_), _)).then(|| graph[value].inputs[0])
}

/// One element for each position of the `varying` axes, if `value` only repeats along the others.
pub(super) fn varying_along(graph: &mut Graph, value: Value, varying: impl Fn(usize) -> bool) -> Result<Option<Value>> {
    let (root, mut layout) = graph.viewed(value);
    for axis in (0..layout.rank()).filter(|&axis| !varying(axis)) {
        if !layout.strides[axis].is(0) {
            return Ok(None);
        }
        layout.shape[axis] = Dim::ONE;
    }
    graph.view(root, Layout::new(layout.shape, layout.strides, layout.offset)).map(Some)
}

impl Stored {
    pub fn of(graph: &mut Graph, value: Value) -> Result<Option<Self>> {
        Ok(Self::of_any_width(graph, value)?.filter(|stored| graph.dtype(stored.codes).is_byte()))
    }

    /// The codes may be `int16` too.
    pub fn of_any_width(graph: &mut Graph, value: Value) -> Result<Option<Self>> {
        if !matches!(graph.dtype(value), DType::F32 | DType::I32) {
            return Ok(None);
        }
        Self::through_views(graph, value, |graph, value| {
            let Some((a, b)) = binary(graph, value, Binary::Mul).filter(|_| graph.dtype(value).is_float()) else {
                return Self::centered(graph, value);
            };
            for (steps, scales) in [(a, b), (b, a)] {
                if let Operand::Tensor(steps) = steps
                    && let Some(stored) = Self::centered(graph, steps)?
                {
                    return Ok(Some(Self { scales: Some(spread(graph, scales, value)?), ..stored }));
                }
            }
            Ok(None)
        })
    }

    /// As [`Self::of`], with one constant zero point and positive scale for all.
    pub fn uniform(graph: &mut Graph, value: Value) -> Result<Option<(Value, Scalar, f64)>> {
        Ok(Self::of(graph, value)?.and_then(|stored| {
            let scale = stored.scales.map_or(Some(1.0), |scales| graph.as_scalar(scales).map(Scalar::float))?;
            Some((stored.codes, graph.as_scalar(stored.zero_points)?, scale)).filter(|_| scale > 0.0)
        }))
    }

    /// The codes less their zero points, as `float32`.
    pub fn steps(self, graph: &mut Graph) -> Result<Value> {
        graph.compute(self.codes.to(DType::F32) - self.zero_points.to(DType::F32))
    }

    fn through_views(
        graph: &mut Graph,
        value: Value,
        find: fn(&mut Graph, Value) -> Result<Option<Self>>,
    ) -> Result<Option<Self>> {
        let Op::View(layout) = graph[value].op.clone() else { return find(graph, value) };
        let Some(inner) = Self::through_views(graph, graph[value].inputs[0], find)? else { return Ok(None) };
        let mut view = |part: Value| graph.view(part, layout.clone());
        let (codes, zero_points) = (view(inner.codes)?, view(inner.zero_points)?);
        Ok(Some(Self { codes, zero_points, scales: inner.scales.map(view).transpose()? }))
    }

    fn centered(graph: &mut Graph, value: Value) -> Result<Option<Self>> {
        Self::through_views(graph, value, |graph, value| {
            let (widened, zero_points) = match binary(graph, value, Binary::Sub) {
                Some((Operand::Tensor(widened), zero_points)) => (widened, zero_points),
                _ => (value, Operand::Number(0.0)),
            };
            let Some(codes) = uncast(graph, widened).filter(|&codes| is_code(graph.dtype(codes))) else {
                return Ok(None);
            };
            let zero_points = spread(graph, zero_points, value)?;
            let zero_points = narrowed(graph, zero_points, graph.dtype(codes))?;
            Ok(zero_points.map(|zero_points| Self { codes, zero_points, scales: None }))
        })
    }
}

/// An operand of `map` as a tensor.
fn spread(graph: &mut Graph, operand: Operand, map: Value) -> Result<Value> {
    match operand {
        Operand::Tensor(value) => Ok(value),
        Operand::Number(number) => graph.full_like(graph.dtype(map), map, number),
    }
}

/// `value` as `dtype`, if that is known to hold all its elements.
fn narrowed(graph: &mut Graph, value: Value, dtype: DType) -> Result<Option<Value>> {
    let (root, layout) = graph.viewed(value);
    let fits = |number: Scalar| number.cast(dtype).float() == number.float();
    let narrow = match uncast(graph, root) {
        Some(source) if graph.dtype(source) == dtype => source,
        _ if graph[root].is_constant && graph.fold(root)?.scalars().all(fits) => graph.cast(root, dtype)?,
        _ => return Ok(None),
    };
    graph.view(narrow, layout).map(Some)
}
