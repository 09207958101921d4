//! Branches, loops and resource variables. A plan follows the path that its call took, with loops unrolled.

use corten_ir::{DType, Graph, Result, Value, ensure, error};

use super::Call;
use super::Field::{Int, Text, Unused};
use crate::layers::searching::holds;

operators! {
    118 "IF" [Int("then"), Int("else")] => branch,
    119 "WHILE" [Int("condition"), Int("body")] => repeat,
    206 "STABLEHLO_COMPOSITE" [Unused, Int("body")] => |graph, op| op.scope.run(graph, op.options.int("body"), &op.variadic(0)?),
    129 "CALL_ONCE" [Int("body")] => |graph, op| op.scope.initialize(graph, op.options.int("body")).map(|()| Vec::<Value>::new()),
    142 "VAR_HANDLE" [Text("container"), Text("name")] => handle,
    143 "READ_VARIABLE" => read,
    144 "ASSIGN_VARIABLE" => assign,
}

fn branch(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let taken = if holds(graph, op.input(0)?)? { "then" } else { "else" };
    op.scope.run(graph, op.options.int(taken), &op.variadic(1)?)
}

fn repeat(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let mut carried = op.variadic(0)?;
    loop {
        let condition = op.scope.run(graph, op.options.int("condition"), &carried)?;
        ensure!(condition.len() == 1, Model, "its condition has {} outputs", condition.len());
        if !holds(graph, condition[0])? {
            return Ok(carried);
        }
        carried = op.scope.run(graph, op.options.int("body"), &carried)?;
    }
}

fn handle(graph: &mut Graph, op: &Call) -> Result<Value> {
    let number = op.output()?.variable.ok_or_else(|| error!(Model, "it must have one output"))?;
    graph.scalar(DType::I32, number as i64)
}

fn read(graph: &mut Graph, op: &Call) -> Result<Value> {
    let number = op.pinned_one(graph, 0)? as usize;
    op.scope.variable(number).ok_or_else(|| error!(Input, "the variable is read before anything is assigned to it"))
}

fn assign(graph: &mut Graph, op: &Call) -> Result<Vec<Value>> {
    let number = op.pinned_one(graph, 0)? as usize;
    op.scope.assign(graph, number, op.input(1)?).map(|()| Vec::new())
}
