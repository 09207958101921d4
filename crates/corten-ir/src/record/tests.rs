use alloc::vec;

use super::*;
use crate::{Binary, DType, Expr, Layout, Math, Term, Unary, dims};

type Forgery = fn(&mut Record);

/// A graph whose one input has `rows` by two.
fn begin(dtype: DType, rows: i64) -> (Graph, Value) {
    let mut graph = Graph::new([rows].into(), None);
    let x = graph.input(0, Type::new(dtype, [Dim::symbol(0, rows), 2.into()].into()));
    (graph, x)
}

/// Records what `build` makes for five rows, changes the record, and replays it for nine.
fn replayed(dtype: DType, build: fn(&mut Graph, Value) -> Result<Value>, forge: Forgery) -> Result<Graph> {
    let ((mut graph, x), mut constants) = (begin(dtype, 5), Vec::new());
    graph.outputs = [build(&mut graph, x).unwrap()].into();
    let mut record = Record::of(&graph, |tensor| {
        constants.push(tensor.clone());
        constants.len() - 1
    });
    forge(&mut record);
    let (mut again, x) = begin(dtype, 9);
    record.replay(&mut again, &[x], (&graph.guards.to_vec(), &[]), |at| Ok(constants[at].clone())).map(|()| again)
}

/// `exp(x @ w)`
fn floats(graph: &mut Graph, x: Value) -> Result<Value> {
    let w = graph.constant(Tensor::new(&[2, 3], vec![1f32; 6])?);
    graph.matmul(x, w).and_then(|product| graph.compute(product.apply(Unary::Exp)))
}

/// The same product of bytes. Its last node is the product, and the one before that the weights' zero points.
fn bytes(graph: &mut Graph, x: Value) -> Result<Value> {
    let w = graph.constant(Tensor::new(&[2, 3], vec![1i8; 6])?);
    let operands = [x, w, graph.full_like(DType::I8, x, 0i64)?, graph.full_like(DType::I8, w, 0i64)?];
    let ty = Type::new(DType::F32, [graph.shape(x)[0].clone(), 3.into()].into());
    graph.add(Op::IntegerProduct(Op::MatMul.into()), &operands, ty)
}

fn last(record: &mut Record) -> &mut Entry {
    record.nodes.last_mut().unwrap()
}

fn terms(terms: &[(Term, DType)]) -> Op {
    let mut expr = Expr::default();
    terms.iter().for_each(|&(term, dtype)| _ = expr.push(term, dtype));
    Op::Map(expr)
}

#[test]
fn a_graph_is_replayed_for_the_new_call() {
    for graph in [replayed(DType::F32, floats, |_| {}).unwrap(), replayed(DType::I8, bytes, |_| {}).unwrap()] {
        assert_eq!(graph.shape(graph.outputs[0]), [Dim::symbol(0, 9), 3.into()]);
    }
}

#[test]
fn a_record_that_breaks_a_rule_is_refused() {
    const X: (Term, DType) = (Term::Input(0), DType::F32);
    let forgeries: [Forgery; 9] = [
        |record| record.nodes[0].op = Op::Input(1),
        |record| record.nodes[0].ty.shape[0] = Dim::symbol(4, 5),
        |record| record.nodes[2].ty.shape = dims(&[500, 3]),
        |record| record.nodes[2].inputs[0] = record.nodes[3].value,
        |record| last(record).inputs.clear(),
        |record| last(record).op = terms(&[X, (Term::Binary(Binary::Less, 0, 0), DType::F32)]),
        |record| last(record).op = terms(&[X, (Term::Cast(0), DType::I8), (Term::Unary(Unary::Exp, 1), DType::F32)]),
        |record| last(record).op = terms(&[X, (Term::Select(0, 0, 0), DType::F32)]),
        |record| record.reads.push(Read { value: record.nodes[0].value, first_symbol: 1 }),
    ];
    for (number, forge) in forgeries.into_iter().enumerate() {
        assert!(replayed(DType::F32, floats, forge).is_err(), "forgery {number}");
    }
}

#[test]
fn an_integer_product_is_held_to_what_kernels_count_on() {
    let forgeries: [Forgery; 3] = [
        // Kernels would write four bytes for each of these.
        |record| last(record).ty.dtype = DType::I8,
        // Each input has a zero point of its own.
        |record| last(record).inputs[2] = last(record).inputs[0],
        // So has each weight.
        |record| last(record).inputs[3] = last(record).inputs[1],
    ];
    for (number, forge) in forgeries.into_iter().enumerate() {
        assert!(replayed(DType::I8, bytes, forge).is_err(), "forgery {number}");
    }
}

#[test]
fn a_view_serves_only_calls_in_which_it_lies_inside() {
    let seventh_row = |record: &mut Record| {
        let view = Op::View(Layout::new(dims(&[2]), dims(&[1]), 12.into()));
        record.nodes[3] = Entry {
            op: view,
            inputs: [record.nodes[0].value].into(),
            ty: Type::new(DType::F32, dims(&[2])),
            ..record.nodes[3]
        };
    };
    let guards = replayed(DType::F32, floats, seventh_row).unwrap().guards.to_vec();
    assert_eq!([6, 7].map(|rows| guards.iter().all(|guard| guard.holds(&[rows]))), [false, true]);
}
