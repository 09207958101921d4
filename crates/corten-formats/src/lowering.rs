//! Lets an operator's function return one result or a list of them.

use corten_ir::{Graph, Item, Result, Value};

/// Toward [the limit](corten_ir::limits::OPERATORS), so many inputs or outputs count as one more operator.
pub(crate) const TENSORS_PER_OPERATOR: usize = 32;

/// Results that can be listed, each as a `T`.
pub(crate) trait Results<T> {
    fn into_list(self) -> Vec<T>;
}

impl<T: From<Value>> Results<T> for Value {
    fn into_list(self) -> Vec<T> {
        vec![self.into()]
    }
}

impl Results<Self> for Item<Value> {
    fn into_list(self) -> Vec<Self> {
        vec![self]
    }
}

impl<T, R: Into<T>> Results<T> for Vec<R> {
    fn into_list(self) -> Vec<T> {
        self.into_iter().map(Into::into).collect()
    }
}

/// Calls an entry of a table of operators. Going through here also tells a closure the types of its arguments.
pub(crate) fn apply<Call, T, R: Results<T>>(
    lowering: impl Fn(&mut Graph, &Call) -> Result<R>,
    graph: &mut Graph,
    op: &Call,
) -> Result<Vec<T>> {
    lowering(graph, op).map(R::into_list)
}
