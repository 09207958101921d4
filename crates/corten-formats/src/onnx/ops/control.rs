//! Branches and loops. Only what this call runs is lowered, so a loop is unrolled and its length becomes a guard.

use corten_ir::{DType, Dim, Graph, Port, Result, Value, bail, ensure};

use super::Call;
use crate::layers::searching::{holds, read_size};
use crate::layers::shapes::{self, flip, pick, stack};
use crate::onnx::call::Item;

operators! {
    "If" => |graph, op| {
        let branch = if holds(graph, op.input(0)?)? { "then_branch" } else { "else_branch" };
        op.run(graph, branch, Vec::new())
    },
    "Loop" => repeat,
    "Scan" => |graph, op| if op.opset() < 9 { scan_batches(graph, op) } else { scan(graph, op, &op.variadic()?) },
    "SequenceMap" => sequence_map,
}

/// Adds each iteration's results to their columns.
fn collect(columns: &mut [Vec<Value>], results: impl IntoIterator<Item = Item>) -> Result<()> {
    columns
        .iter_mut()
        .zip(results)
        .try_for_each(|(column, result)| result.into_tensor().map(|value| column.push(value)))
}

fn repeat(graph: &mut Graph, op: &Call) -> Result<Vec<Item>> {
    let (body, mut carried) = (op.required("body", Call::block)?, op.items(2));
    ensure!(body.outputs.len() > carried.len(), Model, "its body has too few outputs");
    let limit = op.optional(0).map(|limit| read_size(graph, limit)).transpose()?;
    let mut condition = op.optional(1).map_or_else(|| graph.scalar(DType::Bool, true), Ok)?;
    let states = carried.len();
    let mut columns = vec![Vec::new(); body.outputs.len() - 1 - states];
    for iteration in 0i64.. {
        if limit.as_ref().is_some_and(|limit| !graph.guards.less(iteration, limit)) || !holds(graph, condition)? {
            break;
        }
        let inputs = [graph.scalar(DType::I64, iteration)?.into(), condition.into()];
        let mut results = op.run(graph, "body", inputs.into_iter().chain(carried.drain(..)).collect())?;
        collect(&mut columns, results.split_off(1 + states))?;
        carried = results.split_off(1);
        condition = results.remove(0).into_tensor()?;
    }
    for (column, declared) in columns.iter().zip(&body.declared[1 + states..]) {
        carried
            .push(if column.is_empty() { no_rows(graph, declared.as_ref()) } else { stack(graph, column, 0) }?.into());
    }
    Ok(carried)
}

/// What a loop that never runs has collected. Only the declaration can tell its type.
fn no_rows(graph: &mut Graph, declared: Option<&Port>) -> Result<Value> {
    let extents = declared.and_then(|port| port.shape.as_deref()).unwrap_or_default();
    let sizes = extents.iter().map(|extent| Dim::from(extent.as_fixed().unwrap_or(0)));
    let shape = Vec::from_iter([Dim::ZERO].into_iter().chain(sizes));
    graph.full(declared.map_or(DType::F32, |port| port.dtype), &shape, 0i64)
}

fn scan(graph: &mut Graph, op: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
    let (count, outputs) =
        (op.required("num_scan_inputs", Call::int)? as usize, op.required("body", Call::block)?.outputs.len());
    ensure!(
        (1..=inputs.len()).contains(&count) && inputs.len() - count <= outputs,
        Model,
        "it cannot scan {count} inputs"
    );
    let entry = |name: &str, number: usize| op.ints(name).and_then(|entries| entries.get(number).copied()).unwrap_or(0);
    let (first_states, scanned) = inputs.split_at(inputs.len() - count);
    let mut sequences = Vec::new();
    for (number, &x) in scanned.iter().enumerate() {
        let x = graph.move_axis(x, shapes::axis(entry("scan_input_axes", number), graph.rank(x))?, 0)?;
        let backward = entry("scan_input_directions", number) != 0 || entry("directions", number) != 0;
        sequences.push(if backward { flip(graph, x, 0)? } else { x });
    }
    let len = graph.guards.pin(&graph.shape(sequences[0])[0]);
    ensure!(
        sequences.iter().all(|&x| graph.guards.equal(&graph.shape(x)[0], len)),
        Model,
        "its inputs differ in length"
    );

    let mut states: Vec<Item> = first_states.iter().copied().map(Item::from).collect();
    let mut columns = vec![Vec::new(); outputs - states.len()];
    // Without steps, one on zeros still tells the results' shapes.
    for step in 0..len.max(1) {
        for &x in &sequences {
            let x = shapes::fit(graph, x, 0, len.max(1), 0.0)?;
            states.push(pick(graph, x, 0, step)?.into());
        }
        states = op.run(graph, "body", states)?;
        collect(&mut columns, states.split_off(first_states.len()))?;
    }
    let mut results = if len == 0 {
        first_states.to_vec()
    } else {
        states.into_iter().map(Item::into_tensor).collect::<Result<_>>()?
    };
    for (number, column) in columns.iter().enumerate() {
        let all = stack(graph, column, 0).and_then(|all| graph.slice(all, 0, 0, len, 1))?;
        let all = if entry("scan_output_directions", number) != 0 { flip(graph, all, 0)? } else { all };
        results.push(graph.move_axis(all, 0, shapes::axis(entry("scan_output_axes", number), graph.rank(all))?)?);
    }
    Ok(results)
}

/// Opset 8 scans each batch entry by itself, for its own length.
fn scan_batches(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let inputs: Vec<Value> = op.items(1).into_iter().map(Item::into_tensor).collect::<Result<_>>()?;
    let states = inputs.len().saturating_sub(op.required("num_scan_inputs", Call::int)? as usize);
    let shape = inputs.get(states).map(|&x| graph.shape(x).to_vec()).unwrap_or_default();
    let [batch, longest, ..] = &shape[..] else { bail!(Model, "it has no batch to scan") };
    let lengths = op.optional_sizes(graph, 0)?.unwrap_or_default();
    let mut columns = vec![Vec::new(); op.output_count()];
    for entry in 0..graph.guards.pin(batch) as usize {
        let mut own: Vec<Value> = inputs.iter().map(|&x| pick(graph, x, 0, entry)).collect::<Result<_>>()?;
        for x in &mut own[states..] {
            *x = graph.slice(*x, 0, 0, lengths.get(entry).unwrap_or(longest), 1)?;
        }
        for (number, (column, result)) in columns.iter_mut().zip(scan(graph, op, &own)?).enumerate() {
            column.push(if number < states { result } else { shapes::fit(graph, result, 0, longest, 0.0)? });
        }
    }
    columns.iter().map(|column| stack(graph, column, 0)).collect()
}

fn sequence_map(graph: &mut Graph, op: &Call) -> Result<Vec<Item>> {
    let (inputs, len) = (op.items(0), op.item(0).into_sequence()?.len());
    let fits = inputs.iter().all(|input| matches!(input, Item::Tensor(_)) || input.tensors().len() == len);
    ensure!(fits, Input, "its sequences differ in length");
    let mut columns = vec![Vec::new(); op.output_count()];
    for position in 0..len {
        let element = |input: &Item| if let Item::Sequence(all) = input { all[position].into() } else { input.clone() };
        collect(&mut columns, op.run(graph, "body", inputs.iter().map(element).collect())?)?;
    }
    Ok(columns.into_iter().map(Item::Sequence).collect())
}
