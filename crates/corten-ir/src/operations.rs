//! How much arithmetic a node is.

use crate::{DType, Dim, Graph, Op, Term, Value};

impl Graph {
    /// A node's arithmetic, as a number of elements and the operations for each. Their product might overflow.
    pub fn operations(&self, value: Value) -> [Dim; 2] {
        let node = &self[value];
        let operand = |number: usize| self.shape(node.inputs[number]);
        let op = if let Op::IntegerProduct(product) = &node.op { product } else { &node.op };
        let each: Dim = match op {
            Op::Map(expr) => {
                let computes = |term: &&(Term, DType)| !matches!(term.0, Term::Input(_) | Term::Constant(_));
                expr.terms().iter().filter(computes).count().into()
            }
            Op::MatMul => &operand(0)[operand(0).len() - 1] * 2,
            Op::Conv { .. } => operand(1).iter().rev().skip(1).product::<Dim>() * 2,
            Op::Pool { window, .. } => window.kernel.iter().product::<usize>().into(),
            Op::Norm { centered: false, .. } => 3.into(),
            Op::Norm { .. } | Op::Softmax => 5.into(),
            Op::Attention { .. } => {
                let (q, v) = (operand(0), operand(2));
                return [q[..3].iter().product(), &v[1] * (&q[3] + &v[3]) * 2];
            }
            Op::Recurrent { .. } => {
                let weights: Dim = node.inputs[2..].iter().map(|&weights| self.count(weights)).sum();
                return [&operand(0)[0] * &operand(0)[1], weights * 2];
            }
            Op::Reduce { .. } | Op::Accumulate { .. } | Op::Rank { .. } => {
                return [self.count(node.inputs[0]), Dim::ONE];
            }
            _ => Dim::ZERO,
        };
        [self.count(value), each]
    }
}
