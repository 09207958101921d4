//! Walks a file's tables, checking what they refer to and finding each node's operator.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use corten_ir::{DType, Memory, Port, Result, bail, ensure, error, limits};

use super::model::{Entry, Model, Node, Spec, Subgraph};
use super::ops::{self, Operator};
use super::{metadata, tensors};
use crate::flatbuffer::{File, Options, Table};

pub fn model(memory: &Arc<dyn Memory>) -> Result<Model> {
    let file = File::new(memory.bytes());
    let root = file.root()?;
    let version = root.number::<u32>(0)?;
    ensure!(version == 3, Unsupported, "the TFLite file has schema version {version}, and Corten reads version 3");
    let (tensors, graphs) = (tensors::Reader::new(memory, root.tables(4)?), root.tables(2)?);
    ensure!(!graphs.is_empty(), Model, "the TFLite model has no graph");
    let (lacking, state, resources, node_count) = Default::default();
    let mut parser = Parser { tensors, operators: operators(&root)?, lacking, state, resources, node_count };
    let subgraphs = graphs.iter().map(|graph| parser.subgraph(graph)).collect::<Result<Vec<_>>>()?;
    let signatures = root.tables(7)?.iter().map(|table| signature(table, &subgraphs)).collect::<Result<_>>()?;
    let metadata = metadata::read(&root, &parser.tensors.buffers)?;
    Ok(Model { subgraphs, signatures, state: parser.state, metadata, lacking: parser.lacking })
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

/// Nodes and ports are named after these tensors, so their names are paid for again.
fn results(table: &Table, field: usize, tensors: &[Spec]) -> Result<Vec<usize>> {
    let named = |index| position(index, tensors).and_then(|at| table.pay(tensors[at].name.len()).map(|()| at));
    table.numbers(field)?.into_iter().map(named).collect()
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
    tensors: tensors::Reader<'a>,
    operators: Vec<Result<&'static Operator, String>>,
    lacking: BTreeMap<String, usize>,
    state: Vec<Port>,
    /// The resource variables, by their container and name.
    resources: HashMap<[String; 2], usize>,
    node_count: usize,
}

impl Parser<'_> {
    fn subgraph(&mut self, graph: &Table) -> Result<Subgraph> {
        let mut tensors = Vec::new();
        for table in graph.tables(0)? {
            let within = |error: corten_ir::Error| error.within(format!("{:?}", table.text(3).unwrap_or_default()));
            let (mut spec, is_variable) = self.tensors.read(&table).map_err(within)?;
            if is_variable {
                spec.variable = Some(self.new_variable(String::new(), spec.dtype));
            }
            tensors.push(spec);
        }
        let (mut nodes, tables) = (Vec::new(), graph.tables(3)?);
        self.node_count += tables.len();
        limits::OPERATORS.check(self.node_count)?;
        for table in tables {
            let code = table.number::<u32>(0)?;
            match self.operators.get(code as usize) {
                Some(Ok(operator)) => nodes.push(node(operator, &table, &tensors)?),
                Some(Err(name)) => {
                    table.pay(name.len())?;
                    *self.lacking.entry(name.clone()).or_default() += 1;
                }
                None => bail!(Model, "there is no operator {code}"),
            }
        }
        nodes.iter().for_each(|node| self.declare_variable(node, &mut tensors));
        Ok(Subgraph { inputs: results(graph, 1, &tensors)?, outputs: results(graph, 2, &tensors)?, tensors, nodes })
    }

    /// A resource variable is shared by name among subgraphs, and has the type of what is assigned to it.
    fn declare_variable(&mut self, node: &Node, tensors: &mut [Spec]) {
        match (node.operator.name, &node.inputs[..], &node.outputs[..]) {
            ("VAR_HANDLE", _, &[handle]) => {
                let key = ["container", "name"].map(|part| node.options.text(part).to_owned());
                let number =
                    self.resources.get(&key).copied().unwrap_or_else(|| self.new_variable(key.join("/"), DType::F32));
                self.resources.insert(key, number);
                tensors[handle].variable = Some(number);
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

fn node(operator: &'static Operator, table: &Table, tensors: &[Spec]) -> Result<Node> {
    let input = |index: i32| (index != -1).then(|| position(index, tensors)).transpose();
    let inputs = table.numbers(1)?.into_iter().map(input).collect::<Result<_>>()?;
    let options = match table.table(4)?.or(table.table(12)?) {
        _ if operator.code == ops::CUSTOM => {
            let bytes = table.take(table.large_extent(5, [9, 10])?)?;
            Options::of_custom(bytes, operator.fields).map_err(|error| error.within(operator.name))?
        }
        Some(options) => Options::of_table(options, operator.fields)?,
        None => Options::default(),
    };
    Ok(Node::new(operator, inputs, results(table, 2, tensors)?, options, tensors))
}
