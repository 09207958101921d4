//! Looks at how a value is computed, in a graph whose maps are one operation each.

use corten_ir::{Binary, Op, Tensor, Term, Unary, Value};

use super::Exporter;

impl Exporter {
    /// A map's operation and its operands, numbers among them. Any other node has none.
    pub fn operation(&mut self, value: Value) -> Option<(Term, Vec<Value>)> {
        let node = self.graph[value].clone();
        let Op::Map(expr) = &node.op else { return None };
        let operand = |position| match expr.term(position) {
            Term::Input(number) => Some(node.inputs[number]),
            Term::Constant(number) => self.graph.scalar(expr.dtype(position), number).ok(),
            _ => None,
        };
        let term = expr.term(expr.result());
        Some((term, term.operands().map(operand).collect::<Option<_>>()?))
    }

    /// A constant that varies at most along its last axis, as one number or a vector.
    pub fn per_channel(&mut self, value: Value) -> Option<Tensor> {
        let compact =
            self.compact(value, self.graph.rank(value)).ok().filter(|&compact| self.graph[compact].is_constant)?;
        let count = self.shape(compact).last().copied().unwrap_or(1);
        self.graph.reshape(compact, &[count.into()]).and_then(|vector| self.graph.fold(vector)).ok()
    }

    pub fn cast_of(&mut self, value: Value) -> Option<Value> {
        self.operation(value).and_then(|(term, operands)| matches!(term, Term::Cast(_)).then(|| operands[0]))
    }

    pub fn unary_of(&mut self, value: Value, op: Unary) -> Option<Value> {
        let (term, operands) = self.operation(value)?;
        matches!(term, Term::Unary(own, _) if own == op).then(|| operands[0])
    }

    pub fn binary_of(&mut self, value: Value, op: Binary) -> Option<[Value; 2]> {
        let (term, operands) = self.operation(value)?;
        matches!(term, Term::Binary(own, ..) if own == op).then(|| [operands[0], operands[1]])
    }

    /// The `x` of `x op number`.
    pub fn with_number(&mut self, value: Value, op: Binary, number: f64) -> Option<Value> {
        let [x, other] = self.binary_of(value, op)?;
        (self.graph.as_scalar(other)?.float() == number).then_some(x)
    }
}
