//! Walks a file's tables, checking what they refer to and finding each node's operator.

use std::collections::BTreeSet;
use std::sync::Arc;

use corten_ir::{DType, Memory, Port, Result, bail, ensure, error};

use super::model::{Entry, Model, Node, Spec, Subgraph};
use super::ops::{self, Operator};
use super::tensors;
use crate::flatbuffer::Options;
use crate::flatbuffer::{self, Table};

pub fn model(file: &Arc<dyn Memory>) -> Result<Model> {
    let root = Table::root(file.bytes())?;
    let version = root.number::<u32>(0)?;
    ensure!(version == 3, Unsupported, "the TFLite file has schema version {version}, and Corten reads version 3");
    let (buffers, graphs) = (root.tables(4)?, root.tables(2)?);
    ensure!(!graphs.is_empty(), Model, "the TFLite model has no graph");
    let mut parser = Parser { file, operators: operators(&root, &graphs)?, buffers, state: Vec::new() };
    let subgraphs = graphs.iter().map(|graph| parser.subgraph(graph)).collect::<Result<Vec<_>>>()?;
    let signatures = root.tables(7)?.iter().map(|table| signature(table, &subgraphs)).collect::<Result<_>>()?;

    let mut metadata = vec![("description".to_owned(), root.text(3)?)];
    for entry in root.tables(6)? {
        let Some(buffer) = parser.buffers.get(entry.number::<u32>(1)? as usize) else { continue };
        let text = str::from_utf8(&file.bytes()[tensors::buffer_extent(file.bytes(), buffer)?]).unwrap_or_default();
        metadata.push((entry.text(0)?, text.trim_end_matches('\0').to_owned()));
    }
    metadata.retain(|(_, text)| !text.is_empty() && !text.contains('\0'));
    Ok(Model { subgraphs, signatures, state: parser.state, metadata })
}

/// The operator for each of the file's codes. Fails with the names of all that are used and that Corten lacks.
fn operators(root: &Table, graphs: &[Table]) -> Result<Vec<Option<&'static Operator>>> {
    let mut found = Vec::new();
    for entry in root.tables(1)? {
        // Old files have only the narrow field, and new ones fill it up to 127.
        let code = entry.number::<i32>(3)?.max(entry.number::<i8>(0)?.into());
        found.push(ops::find(code, &entry.text(1)?));
    }
    let mut lacking = BTreeSet::new();
    for graph in graphs {
        for node in graph.tables(3)? {
            lacking.extend(found.get(node.number::<u32>(0)? as usize).and_then(|found| found.clone().err()));
        }
    }
    let names = Vec::from_iter(lacking).join(", ");
    ensure!(names.is_empty(), Unsupported, "the model uses TFLite operators that Corten lacks: {names}");
    Ok(found.into_iter().map(Result::ok).collect())
}

fn position(index: i32, tensors: &[Spec]) -> Result<usize> {
    let position = usize::try_from(index).ok().filter(|&position| position < tensors.len());
    position.ok_or_else(|| error!(Model, "there is no tensor {index}"))
}

fn positions(table: &Table, field: usize, tensors: &[Spec]) -> Result<Vec<usize>> {
    table.numbers(field)?.into_iter().map(|index| position(index, tensors)).collect()
}

pub fn origin(operator: &Operator, outputs: &[usize], tensors: &[Spec]) -> Arc<str> {
    match outputs.first() {
        Some(&first) => format!("{} {:?}", operator.name, tensors[first].name).into(),
        None => operator.name.into(),
    }
}

fn signature(table: &Table, subgraphs: &[Subgraph]) -> Result<(String, Entry)> {
    let (name, subgraph) = (table.text(2)?, table.number::<u32>(4)? as usize);
    let Some(Subgraph { tensors, .. }) = subgraphs.get(subgraph) else {
        bail!(Model, "the signature {name:?} has no subgraph")
    };
    let aliases = |field| -> Result<Vec<_>> {
        table.tables(field)?.iter().map(|alias| Ok((alias.text(0)?, position(alias.number(1)?, tensors)?))).collect()
    };
    Ok((name, Entry { subgraph, inputs: aliases(0)?, outputs: aliases(1)? }))
}

struct Parser<'a> {
    file: &'a Arc<dyn Memory>,
    buffers: Vec<Table<'a>>,
    operators: Vec<Option<&'static Operator>>,
    state: Vec<Port>,
}

impl Parser<'_> {
    fn subgraph(&mut self, graph: &Table) -> Result<Subgraph> {
        let mut tensors = Vec::new();
        for table in graph.tables(0)? {
            let within = |error: corten_ir::Error| error.within(format!("{:?}", table.text(3).unwrap_or_default()));
            let description = tensors::describe(self.file, &self.buffers, &table).map_err(within)?;
            let (is_variable, mut spec) = (description.is_variable, description.into_spec().map_err(within)?);
            if is_variable {
                spec.variable = Some(self.new_variable(String::new(), spec.dtype));
            }
            tensors.push(spec);
        }
        let nodes: Vec<Node> = graph.tables(3)?.iter().map(|node| self.node(node, &tensors)).collect::<Result<_>>()?;
        nodes.iter().for_each(|node| self.declare_variable(node, &mut tensors));
        Ok(Subgraph { inputs: positions(graph, 1, &tensors)?, outputs: positions(graph, 2, &tensors)?, tensors, nodes })
    }

    fn node(&self, table: &Table, tensors: &[Spec]) -> Result<Node> {
        let code = table.number::<u32>(0)?;
        let Some(&Some(operator)) = self.operators.get(code as usize) else {
            bail!(Model, "there is no operator {code}")
        };
        let input = |index: i32| (index != -1).then(|| position(index, tensors)).transpose();
        let inputs = table.numbers(1)?.into_iter().map(input).collect::<Result<_>>()?;
        let outputs = positions(table, 2, tensors)?;
        let origin = origin(operator, &outputs, tensors);
        let options = match table.table(4)?.or(table.table(12)?) {
            _ if operator.code == ops::CUSTOM => {
                let bytes = match (table.number::<u64>(9)? as usize, table.number::<u64>(10)? as usize) {
                    (0 | 1, _) => &self.file.bytes()[table.extent::<u8>(5)?],
                    (start, len) => flatbuffer::bytes(self.file.bytes(), start, len)?,
                };
                Options::of_custom(bytes, operator.fields).map_err(|error| error.within(&origin))?
            }
            Some(options) => Options::of_table(options, operator.fields)?,
            None => Options::default(),
        };
        Ok(Node { operator, origin, inputs, outputs, options })
    }

    /// A resource variable is shared by name among subgraphs, and has the type of what is assigned to it.
    fn declare_variable(&mut self, node: &Node, tensors: &mut [Spec]) {
        match (node.operator.name, &node.inputs[..], &node.outputs[..]) {
            ("VAR_HANDLE", _, &[handle]) => {
                let name = format!("{}/{}", node.options.text("container"), node.options.text("name"));
                let known = self.state.iter().position(|port| port.name == name);
                tensors[handle].variable = Some(known.unwrap_or_else(|| self.new_variable(name, DType::F32)));
            }
            ("ASSIGN_VARIABLE", &[Some(handle), Some(value)], _) if let Some(number) = tensors[handle].variable => {
                self.state[number].dtype = tensors[value].dtype;
            }
            _ => {}
        }
    }

    fn new_variable(&mut self, name: String, dtype: DType) -> usize {
        self.state.push(Port { is_optional: true, ..Port::new(name, dtype, None) });
        self.state.len() - 1
    }
}
