//! Writes a graph of fixed sizes as TOSA 1.0.
//!
//! A node becomes one of TOSA's operators, or is first rebuilt from simpler nodes. TOSA has neither `int64` nor
//! `uint8`: the first is held in `int32`, and the second in `int8`, less 128.

mod elementwise;
mod file;
mod fixed_point;
mod layers;
mod matching;
mod program;
mod views;
mod windows;

use std::collections::{BTreeMap, HashMap};

use corten_ir::{DType, ErrorKind, Formula, Graph, Op, Port, Result, Scalar, Tensor, Value, ensure, error};

use program::{Action, Code, Id, Program, type_code};

/// Heads the list of what stands in the way.
pub const REFUSAL: &str = "the model uses what Corten cannot express in TOSA:";
/// The limit of TOSA's level 8K.
const HIGHEST_RANK: usize = 6;
/// Sizes and positions are `int32`.
const MOST_ELEMENTS: usize = i32::MAX as usize;

/// `shapes` are those of the `inputs`. If anything cannot be expressed, the error lists it all.
pub fn export(graph: &Graph, inputs: &[Port], shapes: &[Vec<usize>], outputs: &[Port]) -> Result<Vec<u8>> {
    let graph = elementwise::split_maps(graph)?;
    let (results, needed) = (graph.outputs.clone(), graph.needed_by(graph.results()));
    let mut exporter = Exporter { graph, program: Program::default(), known: HashMap::new(), inputs: Vec::new() };
    let mut given = Vec::new();
    for (port, shape) in inputs.iter().zip(shapes) {
        let id = exporter.program.push(Action::Input, &[], held(port.dtype), shape);
        let inner = if port.dtype == DType::U8 { exporter.change_sign(id, true)? } else { id };
        given.push((port.name.as_str(), id));
        exporter.inputs.push(inner);
    }
    // Going in order keeps the recursion shallow. Views and constants wait, as their users may want another form.
    for value in exporter.graph.values().filter(|value| needed[value.index()]) {
        if !exporter.graph[value].is_constant && !matches!(exporter.graph[value].op, Op::View(_)) {
            exporter.id(value)?;
        }
    }
    let mut returned = Vec::new();
    for (port, value) in outputs.iter().zip(results) {
        let (id, dtype) = (exporter.id(value)?, exporter.graph.dtype(value));
        let id = match dtype {
            DType::U8 => exporter.change_sign(id, false)?,
            _ => exporter.program.convert(Code::Identity, &[], &[id], held(dtype)),
        };
        returned.push((port.name.as_str(), id));
    }
    let needed = exporter.program.needed_by(given.iter().chain(&returned).map(|&(_, id)| id));
    check(&exporter.program, &needed)?;
    file::write(&exporter.program, &needed, [&given, &returned])
}

fn check(program: &Program, needed: &[bool]) -> Result<()> {
    let mut lacking: BTreeMap<String, Option<&str>> = BTreeMap::new();
    for (instruction, _) in program.instructions.iter().zip(needed).filter(|&(_, &needed)| needed) {
        let (what, place) = match (&instruction.action, type_code(instruction.dtype)) {
            (Action::Lack(what, place), _) => (what.clone(), place.as_deref()),
            (_, Err(error)) => (error.to_string(), None),
            _ if instruction.shape.len() > HIGHEST_RANK => (format!("tensors of rank above {HIGHEST_RANK}"), None),
            _ if instruction.shape.iter().product::<usize>() > MOST_ELEMENTS => {
                (format!("tensors of more than {MOST_ELEMENTS} elements"), None)
            }
            _ if instruction.shape.contains(&0) => ("empty tensors".to_owned(), None),
            _ => continue,
        };
        lacking.entry(what).or_insert(place);
    }
    let line =
        |(what, place): (String, Option<&str>)| place.map_or(what.clone(), |place| format!("{what}, first in {place}"));
    let lines = Vec::from_iter(lacking.into_iter().map(line));
    ensure!(lines.is_empty(), Unsupported, "{REFUSAL}\n  {}", lines.join("\n  "));
    Ok(())
}

/// The type in which TOSA holds a tensor.
fn held(dtype: DType) -> DType {
    match dtype {
        DType::I64 => DType::I32,
        DType::U8 => DType::I8,
        other => other,
    }
}

/// How much less than its value a held element is.
fn offset(dtype: DType) -> i64 {
    if dtype == DType::U8 { 128 } else { 0 }
}

fn held_scalar(number: Scalar, dtype: DType) -> Scalar {
    if dtype == DType::U8 { Scalar::Int(number.int() - 128) } else { number }
}

struct Exporter {
    /// Each of its maps is one operation. It grows as nodes are rebuilt.
    graph: Graph,
    program: Program,
    known: HashMap<Value, Id>,
    inputs: Vec<Id>,
}

impl Exporter {
    /// The instruction that computes `value`.
    fn id(&mut self, value: Value) -> Result<Id> {
        if let Some(&id) = self.known.get(&value) {
            return Ok(id);
        }
        let (node, outer) = (self.graph[value].clone(), self.graph.origin.clone());
        self.graph.origin = node.origin.clone();
        let id = match self.translate(value) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let roots = Vec::from_iter(node.inputs.iter().map(|&input| self.graph.viewed(input).0));
                let inputs = Vec::from_iter(roots.iter().filter_map(|root| self.known.get(root).copied()));
                let lack = Action::Lack(error.to_string(), node.origin);
                self.program.push(lack, &inputs, held(node.ty.dtype), &self.shape(value))
            }
            other => other?,
        };
        self.graph.origin = outer;
        self.known.insert(value, id);
        Ok(id)
    }

    fn translate(&mut self, value: Value) -> Result<Id> {
        let node = self.graph[value].clone();
        ensure!(!self.graph.is_empty(value), Unsupported, "empty tensors");
        match &node.op {
            Op::Input(number) => self.inputs.get(*number).copied().ok_or_else(|| error!(Unsupported, "random numbers")),
            _ if node.is_constant => self.constant(value),
            Op::View(layout) => self.view(node.inputs[0], &layout.evaluate(&[])),
            Op::Map(_) => self.fused(value)?.map_or_else(|| self.map(value), Ok),
            Op::Conv { .. } | Op::MatMul => self.product(value, None),
            Op::Pool { reduction, window } => self.pool(value, *reduction, window),
            _ => self.layer(value),
        }
    }

    fn constant(&mut self, value: Value) -> Result<Id> {
        let (tensor, dtype) = (self.graph.fold(value)?, self.graph.dtype(value));
        if held(dtype) == dtype {
            return Ok(self.program.constant(tensor));
        }
        let fits = tensor.scalars().all(|number| i32::try_from(number.int()).is_ok());
        ensure!(fits, Unsupported, "integers of more than 32 bits");
        let narrow = Tensor::from_fn(held(dtype), tensor.shape(), |at| held_scalar(tensor.get(at), dtype))?;
        Ok(self.program.constant(narrow))
    }

    fn compute(&mut self, formula: impl Into<Formula>) -> Result<Id> {
        self.graph.compute(formula).and_then(|value| self.id(value))
    }

    fn shape(&self, value: Value) -> Vec<usize> {
        corten_ir::evaluate_shape(self.graph.shape(value), &[])
    }

    /// `value` under another shape of equal size.
    fn shaped(&mut self, value: Value, shape: &[usize]) -> Result<Id> {
        self.graph.reshape(value, &corten_ir::dims(shape)).and_then(|reshaped| self.id(reshaped))
    }
}
