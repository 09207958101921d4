//! Which nodes the delegate takes.

use std::collections::HashSet;

use corten::{ErrorKind, Result};
use corten_formats::tflite::live::{LiveNode, Partition};
use corten_ir::{ensure, error};

use super::settings::Settings;
use super::{Interpreter, kernel};
use crate::ffi::{guarded, log};

const DEQUANTIZE: i32 = 6;
const DENSIFY: i32 = 124;

/// Every node that Corten can run. TFLite then joins them into the largest partitions that it can.
pub fn select(interpreter: &impl Interpreter, settings: &Settings) -> Result<Vec<i32>> {
    let plan = interpreter.plan()?;
    let (mut taken, mut reasons) = (Vec::new(), Vec::new());
    for &index in &plan {
        match guarded(|| try_out(interpreter, interpreter.node(index)?)) {
            Ok(()) => taken.push(index),
            Err(reason) => reasons.push(format!("\n  node {index}: {reason}")),
        }
    }
    let summary = format!("{} of {} nodes are delegated{}", taken.len(), plan.len(), reasons.concat());
    ensure!(settings.falls_back || reasons.is_empty(), Unsupported, "fallback is disabled, but only {summary}");
    if settings.is_verbose {
        log(summary);
    }
    // Else the first partition would unpack the weights of all, and hand them on in each call.
    if !reasons.is_empty() {
        let unpackers = unpackers(interpreter, taken.iter().copied())?;
        taken.retain(|index| !unpackers.contains(index));
    }
    Ok(taken)
}

/// Lowers the node alone, for the sizes that its inputs now have.
fn try_out(interpreter: &impl Interpreter, node: LiveNode) -> Result<()> {
    if let (DENSIFY, &[sparse @ 0..=i32::MAX]) = (node.code, node.inputs) {
        let is_shown = interpreter.declaration(sparse).sparsity.is_some();
        ensure!(is_shown, Unsupported, "DENSIFY: the stable API does not show a sparse form");
    }
    let outputs = node.outputs;
    let partition = Partition::new(&[node], outputs, &|tensor| interpreter.describe(tensor))?;
    let is_open = |tensor: i32| interpreter.declaration(tensor).signature.contains(&-1);
    match kernel::input_shapes(interpreter, &partition).and_then(|shapes| partition.output_shapes(&shapes)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
        // Until the graph is prepared, an open size holds a placeholder that need not fit.
        Err(error)
            if error.kind() != ErrorKind::NeedsData && !partition.reads.iter().any(|edge| is_open(edge.index)) =>
        {
            Err(error!(Unsupported, "{error}"))
        }
        _ => Ok(()),
    }
}

/// Those of `nodes` that only turn `float16`, integer or sparse constants into plain weights.
fn unpackers(interpreter: &impl Interpreter, nodes: impl Iterator<Item = i32>) -> Result<Vec<i32>> {
    let (mut found, mut weights) = (Vec::new(), HashSet::new());
    for index in nodes {
        if let LiveNode { code: DEQUANTIZE | DENSIFY, inputs: &[input], outputs, .. } = interpreter.node(index)?
            && (weights.contains(&input) || interpreter.is_constant(input))
        {
            weights.extend(outputs.iter().copied());
            found.push(index);
        }
    }
    Ok(found)
}

/// `own` nodes, after any others that unpack their weights. Those then count as constants, and are packed once.
pub fn with_unpackers<'a>(interpreter: &'a impl Interpreter, own: &[i32]) -> Result<Vec<LiveNode<'a>>> {
    let mut nodes: Vec<LiveNode> = own.iter().rev().map(|&index| interpreter.node(index)).collect::<Result<_>>()?;
    let mut read: HashSet<i32> = nodes.iter().flat_map(|node| node.inputs).copied().collect();
    let earlier = 0..own.iter().copied().max().unwrap_or(0);
    for index in unpackers(interpreter, earlier)?.into_iter().rev().filter(|index| !own.contains(index)) {
        let node = interpreter.node(index)?;
        if node.outputs.iter().any(|output| read.contains(output)) && try_out(interpreter, node.clone()).is_ok() {
            read.extend(node.inputs);
            nodes.push(node);
        }
    }
    nodes.reverse();
    Ok(nodes)
}
