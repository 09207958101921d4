//! Walks a file's tables, checking what they refer to and finding each node's operator.

use std::collections::BTreeMap;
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
    let mut parser =
        Parser { file, operators: operators(&root)?, buffers, state: Vec::new(), lacking: BTreeMap::new() };
    let subgraphs = graphs.iter().map(|graph| parser.subgraph(graph)).collect::<Result<Vec<_>>>()?;
    let signatures = root.tables(7)?.iter().map(|table| signature(table, &subgraphs)).collect::<Result<_>>()?;

    let mut metadata = vec![("description".to_owned(), root.text(3)?)];
    for entry in root.tables(6)? {
        let Some(buffer) = parser.buffers.get(entry.number::<u32>(1)? as usize) else { continue };
        let bytes = &file.bytes()[tensors::buffer_extent(file.bytes(), buffer)?];
        if entry.text(0)? == "TFLITE_METADATA" {
            // It is only advice, so a model whose metadata is damaged still runs.
            metadata.extend(normalization(bytes).unwrap_or_default());
        }
        let text = str::from_utf8(bytes).unwrap_or_default();
        metadata.push((entry.text(0)?, text.trim_end_matches('\0').to_owned()));
    }
    metadata.retain(|(_, text)| !text.is_empty() && !text.contains('\0'));
    Ok(Model { subgraphs, signatures, state: parser.state, metadata, lacking: parser.lacking })
}

/// The mean and deviation by which the first input's levels, from 0 to 255, are to be normalised.
fn normalization(metadata: &[u8]) -> Result<Vec<(String, String)>> {
    const NORMALIZATION: u8 = 1;
    let Some(&subgraph) = Table::root(metadata)?.tables(3)?.first() else { return Ok(Vec::new()) };
    let Some(&input) = subgraph.tables(2)?.first() else { return Ok(Vec::new()) };
    let mut entries = Vec::new();
    for unit in input.tables(4)? {
        let (NORMALIZATION, Some(options)) = (unit.number::<u8>(0)?, unit.table(1)?) else { continue };
        for (field, key) in ["input_mean", "input_std"].into_iter().enumerate() {
            let numbers = Vec::from_iter(options.numbers::<f32>(field)?.iter().map(f32::to_string));
            entries.push((key.to_owned(), numbers.join(",")));
        }
    }
    Ok(entries)
}

/// The operator for each of the file's codes, or its name if Corten lacks it.
fn operators(root: &Table) -> Result<Vec<Result<&'static Operator, String>>> {
    let find = |entry: &Table| {
        // Old files have only the narrow field, and new ones fill it up to 127.
        let code = entry.number::<i32>(3)?.max(entry.number::<i8>(0)?.into());
        Ok(ops::find(code, &entry.text(1)?))
    };
    root.tables(1)?.iter().map(find).collect()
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
    operators: Vec<Result<&'static Operator, String>>,
    lacking: BTreeMap<String, usize>,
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
        let mut nodes = Vec::new();
        for table in graph.tables(3)? {
            let code = table.number::<u32>(0)?;
            match self.operators.get(code as usize) {
                Some(Ok(operator)) => nodes.push(self.node(operator, &table, &tensors)?),
                Some(Err(name)) => *self.lacking.entry(name.clone()).or_default() += 1,
                None => bail!(Model, "there is no operator {code}"),
            }
        }
        nodes.iter().for_each(|node| self.declare_variable(node, &mut tensors));
        Ok(Subgraph { inputs: positions(graph, 1, &tensors)?, outputs: positions(graph, 2, &tensors)?, tensors, nodes })
    }

    fn node(&self, operator: &'static Operator, table: &Table, tensors: &[Spec]) -> Result<Node> {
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
