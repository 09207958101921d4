//! Branches and loops. Only what this call runs is lowered, so a loop is unrolled and its length becomes a guard.
//!
//! PIR's blocks take arguments and yield results. Those of a `.pdmodel` set variables instead.

use corten_ir::{Graph, Result, Value, bail};

use super::Call;
use crate::layers::searching::{holds, read_pinned_size};

operators! {
    "conditional_block" "Cond" => |graph, op| {
        if holds(graph, op.input("Cond")?)? { run(graph, op, 0, Vec::new()) } else { Ok(Vec::new()) }
    },
    "if" "Cond" => |graph, op| {
        let branch = usize::from(!holds(graph, op.input("Cond")?)?);
        run(graph, op, branch, Vec::new())
    },
    "select_input" "X Mask" => |graph, op| {
        let choice = read_pinned_size(graph, op.input("Mask")?)?;
        let Some(slot) = op.slots("X").nth(choice as usize) else { bail!(Model, "it has no input {choice}") };
        op.scope.get([slot])
    },
    "while" "Condition Carried" => repeat,
}

fn run(graph: &mut Graph, op: &Call, block: usize, arguments: Vec<Value>) -> Result<Vec<Value>> {
    let Some(block) = op.node.blocks.get(block) else { bail!(Model, "its block is missing") };
    op.scope.run(graph, block, arguments)
}

fn repeat(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let (mut condition, mut carried) = (op.input("Condition")?, op.list("Carried")?);
    while holds(graph, condition)? {
        carried = run(graph, op, 0, carried)?;
        condition = if carried.is_empty() { op.input("Condition")? } else { carried.remove(0) };
    }
    Ok(carried)
}
