//! Makes one product of two that are added, as a residual block's last and its shortcut are: `a·V + b·W` is
//! `[a b]·[V; W]`. Neither the first product nor the concatenation then reaches memory.

use std::collections::HashMap;

use corten_compile::{Uses, repeated_constant, rewrite};
use corten_ir::{Binary, DType, Dim, Expr, Graph, Layout, Op, Result, Term, Value};

use crate::templates::product::PACKED_DEPTH;

/// An input of a map that is a product, perhaps plus something.
#[derive(Clone, Copy)]
struct Addend {
    input: usize,
    product: Value,
    plus: Option<Value>,
}

/// `narrow` is the type in which `float32` products will be multiplied, if it is another.
pub fn join_summed_products(graph: &Graph, narrow: Option<DType>) -> Result<Graph> {
    let (uses, mut copies) = (Uses::of(graph), HashMap::new());
    rewrite(graph, |new, old, mut copy| {
        if let Op::Map(expr) = &graph[old].op
            && (graph.dtype(old).is_half() || (graph.dtype(old) == DType::F32 && narrow.is_some()))
            && let Some([own, other]) = summed(graph, &uses, old, expr)
        {
            let factors = |new: &mut Graph, addend: Addend| factors(graph, addend.product, new, &copies);
            let ([a, v], [b, w]) = (factors(new, own)?, factors(new, other)?);
            let (left, right) = (new.concat(&[a, b], graph.rank(old) - 1)?, new.concat(&[v, w], 0)?);
            let mut inputs: Vec<Value> = graph[old].inputs.iter().map(|input| copies[input]).collect();
            inputs[own.input] = new.matmul(left, right)?;
            inputs[other.input] = match other.plus {
                Some(plus) => copies[&plus],
                None => new.scalar(graph.dtype(other.product), 0.0)?,
            };
            copy = new.map(expr, &inputs, graph.shape(old))?;
        }
        copies.insert(old, copy);
        Ok(copy)
    })
}

/// Two addends of one sum in `map`, of which the first is a bare product.
fn summed(graph: &Graph, uses: &Uses, map: Value, expr: &Expr) -> Option<[Addend; 2]> {
    let is_product = |value: Value| uses.only_user(value).is_some() && multiplies_rows(graph, value);
    let addend = |(input, &value): (usize, &Value)| match (&graph[value].op, &graph[value].inputs[..]) {
        _ if is_product(value) => Some(Addend { input, product: value, plus: None }),
        (Op::Map(sum), &[a, b]) if uses.only_user(value).is_some() && sum.terms().len() == 3 => {
            let (product, plus) = if is_product(a) { (a, b) } else { (b, a) };
            let fits = is_product(product) && graph[plus].is_constant && sum_of(sum, 0).is_some();
            fits.then_some(Addend { input, product, plus: Some(plus) })
        }
        _ => None,
    };
    let addends: Vec<Addend> = graph[map].inputs.iter().enumerate().filter_map(addend).collect();
    let own = *addends.iter().find(|addend| addend.plus.is_none())?;
    let sum = sum_of(expr, own.input)?;
    let other = addends.iter().find(|other| other.input != own.input && sum_of(expr, other.input) == Some(sum))?;
    Some([own, *other])
}

/// The last term of the additions through which alone an input reaches the result.
fn sum_of(expr: &Expr, input: usize) -> Option<usize> {
    let terms = || expr.terms().iter().map(|&(term, _)| term).enumerate();
    let only = |found: Vec<usize>| <[usize; 1]>::try_from(found).ok().map(|[one]| one);
    let addition = |&operand: &usize| {
        let users = terms().flat_map(|(at, term)| term.operands().filter(move |&own| own == operand).map(move |_| at));
        only(users.collect()).filter(|&user| matches!(expr.term(user), Term::Binary(Binary::Add, ..)))
    };
    let start = only(terms().filter(|&(_, term)| term == Term::Input(input)).map(|(at, _)| at).collect())?;
    std::iter::successors(addition(&start), addition).last()
}

/// Whether `value` is rows or single pixels times a constant matrix, whose depth is whole steps of a kernel.
fn multiplies_rows(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let is_by_rows = match &node.op {
        Op::Conv { window, groups: 1 } => !window.is_padded() && window.kernel.iter().all(|&taps| taps == 1),
        op => matches!(op, Op::MatMul),
    };
    let is_whole = |(_, layout): (_, Layout)| layout.shape[0].known_factor().is_multiple_of(PACKED_DEPTH as u64);
    is_by_rows && !node.is_constant && repeated_constant(graph, node.inputs[1], 2).is_some_and(is_whole)
}

/// In the `new` graph, the rows and the matrix that `product` multiplies.
fn factors(graph: &Graph, product: Value, new: &mut Graph, copies: &HashMap<Value, Value>) -> Result<[Value; 2]> {
    let (inputs, last) = (&graph[product].inputs, graph.rank(product) - 1);
    let mut rows = Layout::dense(graph.shape(inputs[0]));
    if let Op::Conv { window, .. } = &graph[product].op {
        rows.shape[..last].clone_from_slice(&graph.shape(product)[..last]);
        rows.strides[1..]
            .iter_mut()
            .zip(&window.strides)
            .for_each(|(stride, &step)| *stride = &*stride * Dim::from(step));
    }
    let (root, matrix) = repeated_constant(graph, inputs[1], 2).expect("it multiplies rows");
    Ok([new.view(copies[&inputs[0]], rows)?, new.view(copies[&root], matrix)?])
}
