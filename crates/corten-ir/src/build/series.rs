//! Primitives that walk along an axis: resizing, running totals, ranking, recurrence, suppression and unpacking.

use alloc::vec::Vec;

use crate::{Alignment, Binary, CellStep, DType, Dim, Graph, Op, Result, Sampling, Term, Type, Value};
use crate::{bail, ensure, limits};

impl Graph {
    /// Gives each of the `(axis, size, sampling)` its new size.
    pub fn resize(&mut self, x: Value, changes: &[(usize, Dim, Sampling)]) -> Result<Value> {
        let (mut shape, mut axes) = (self.shape(x).to_vec(), alloc::vec![None; self.rank(x)]);
        for (axis, size, sampling) in changes {
            self.check_axis(x, *axis)?;
            if self.guards.less(limits::RESIZED_AXIS.most as i64, size) {
                return Err(limits::RESIZED_AXIS.refusal());
            }
            let moves = matches!(sampling.alignment, Alignment::Crop(..));
            if moves || sampling.scale.is_some_and(|scale| scale.0 != 1.0) || *size != shape[*axis] {
                (shape[*axis], axes[*axis]) = (size.clone(), Some(*sampling));
            }
        }
        if axes.iter().all(Option::is_none) {
            return Ok(x);
        }
        let fits = !self.is_empty(x) || shape.iter().any(|size| self.guards.equal(size, 0));
        ensure!(fits, Model, "cannot resize the empty {:?} to {shape:?}", self.shape(x));
        self.add(Op::Resize { axes }, &[x], Type::new(self.dtype(x), shape))
    }

    /// Each element joined with all that come before it along `axis`.
    pub fn accumulate(&mut self, combine: Binary, x: Value, axis: usize) -> Result<Value> {
        self.check_axis(x, axis)?;
        if self.shape(x)[axis].is(1) {
            return Ok(x);
        }
        self.add(Op::Accumulate { combine, axis }, &[x], Type::new(self.dtype(x), self.shape(x).to_vec()))
    }

    /// The positions along `axis` of the `count` largest or smallest elements. See [`Op::Rank`].
    pub fn top(&mut self, x: Value, axis: usize, count: impl Into<Dim>, largest: bool) -> Result<Value> {
        let (last, count) = (self.rank(x).saturating_sub(1), count.into());
        let rows = self.move_axis(x, axis, last)?;
        let mut shape = self.shape(rows).to_vec();
        ensure!(!self.guards.less(&shape[last], &count), Model, "cannot pick {count:?} of {:?}", shape[last]);
        shape[last] = count;
        let positions = self.add(Op::Rank { largest }, &[rows], Type::new(DType::I64, shape))?;
        self.move_axis(positions, last, axis)
    }

    /// See [`Op::Recurrent`].
    pub fn recurrent(
        &mut self,
        cell: Vec<CellStep>,
        sequence: Value,
        state: Value,
        weights: &[Value],
    ) -> Result<Value> {
        let inputs = [&[sequence, state], weights].concat();
        let dtype = self.common_dtype(&inputs)?;
        let shapes: Vec<&[Dim]> = inputs.iter().map(|&input| self.shape(input)).collect();
        let misfit =
            || crate::error!(Model, "a sequence, states and weights of shapes {shapes:?} do not fit each other");
        let ([steps, batch, given, width], [_, states, _]) = (shapes[0], shapes[1]) else { return Err(misfit()) };
        let guards = &self.guards;
        let state_count = guards.pin(states) as usize;
        let (mut lanes, mut matrices) = (guards.pin(given) as usize + state_count, shapes[2..].iter());
        let mut fits = dtype.is_float() && guards.same_shape(shapes[1], &[batch, states, width].map(Dim::clone));
        for step in &cell {
            fits &= match step {
                CellStep::Multiply(state) => matches!(matrices.next(), Some([rows, products, columns]) if {
                    lanes += guards.pin(products) as usize;
                    *state < state_count && guards.equal(rows, width) && guards.equal(columns, width)
                }),
                CellStep::Update(state, expr) => {
                    let unknown = |(term, _): &(Term, DType)| matches!(term, Term::Input(lane) if *lane >= lanes);
                    *state < state_count && !expr.terms().iter().any(unknown)
                }
            };
        }
        if !fits {
            return Err(misfit());
        }
        let shape = [steps, batch, states, width].map(Dim::clone);
        self.add(Op::Recurrent { cell }, &inputs, Type::new(dtype, shape.into()))
    }

    /// Non-maximum suppression, which keeps at most `most` boxes of each group. See [`Op::Suppress`].
    pub fn suppress(&mut self, [boxes, scores, overlap, least_score]: [Value; 4], most: Dim) -> Result<Value> {
        let inputs = [boxes, scores, self.reshape(overlap, &[])?, self.reshape(least_score, &[])?];
        self.common_dtype(&inputs)?;
        let shape = match self.shape(scores) {
            [batch, classes, count]
                if self.guards.same_shape(self.shape(boxes), &[batch.clone(), count.clone(), 4.into()]) =>
            {
                [batch.clone(), classes.clone(), self.guards.min(self.guards.max(most, 0), count)]
            }
            other => bail!(Model, "boxes {:?} do not fit scores {other:?}", self.shape(boxes)),
        };
        self.add(Op::Suppress, &inputs, Type::new(DType::I64, shape.into()))
    }

    /// See [`Op::Unpack`]. The scales and zero points are broadcast.
    pub fn unpack(&mut self, bits: usize, packed: Value, scales: Value, zero_points: Value) -> Result<Value> {
        let dtype = self.common_dtype(&[scales, zero_points])?;
        ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits");
        let (DType::U8, Some((bytes, blocks))) = (self.dtype(packed), self.shape(packed).split_last()) else {
            bail!(Model, "packed codes must be rows of uint8, not {} {:?}", self.dtype(packed), self.shape(packed))
        };
        let (blocks, shape) = (blocks.to_vec(), [blocks, &[bytes * (8 / bits)]].concat());
        let inputs = [packed, self.broadcast(scales, &blocks)?, self.broadcast(zero_points, &blocks)?];
        self.add(Op::Unpack { bits }, &inputs, Type::new(dtype, shape))
    }
}
