//! Reads a `.pdmodel`, in which operators name the variables that they read and set.

use std::collections::HashMap;
use std::mem::take;

use corten_ir::{Port, Result, Scalar, bail, limits};
use prost::Message;

use super::program::{self, Attribute, Block, Node, Program, Slot};
use super::proto;
use crate::protobuf;

/// The roles of the results that lowerings give, in their order. Other roles serve training.
const RESULT_ROLES: [&str; 6] = ["Out", "Output", "Y", "Indices", "Index", "NmsRoisNum"];

/// The first block comes first, and starts with its number, 0, and its parent's, -1.
pub fn is_pdmodel(file: &[u8]) -> bool {
    let Some(mut block) = file.strip_prefix(b"\x0a") else { return false };
    prost::decode_length_delimiter(&mut block).is_ok() && block.starts_with(b"\x08\x00\x10\xff\xff\xff\xff")
}

pub fn read(file: &[u8]) -> Result<Program> {
    // Blocks hold variables and operators, and those hold attributes.
    protobuf::limit_fields(file, &[1, 4], limits::PADDLE_FIELDS)?;
    let mut file = proto::Program::decode(file).map_err(program::damaged)?;
    let mut reader = Reader::default();
    for variable in file.blocks.iter_mut().flat_map(|block| take(&mut block.variables)) {
        let Some(dense) = variable.content.dense else { continue };
        if variable.is_persistent {
            let slot = reader.program.slot(&variable.name);
            reader.program.parameters.insert(variable.name.clone(), slot);
        }
        reader.declared.entry(variable.name).or_insert(dense.tensor);
    }
    reader.unread = file.blocks.into_iter().map(Some).collect();
    let main = reader.block(0, 0)?;
    let in_order = |mut ports: Vec<(i32, (Slot, Port))>| {
        ports.sort_by_key(|&(column, _)| column);
        ports.into_iter().map(|(_, port)| port).collect()
    };
    let (mut program, version) = (reader.program, file.version.number);
    (program.main, program.inputs, program.outputs) = (main, in_order(reader.feeds), in_order(reader.fetches));
    let version = format!("{}.{}.{}", version / 1_000_000, version / 1000 % 1000, version % 1000);
    program.metadata.push(("paddle_version".into(), version));
    Ok(program)
}

#[derive(Default)]
struct Reader {
    program: Program,
    declared: HashMap<String, proto::Tensor>,
    unread: Vec<Option<proto::Block>>,
    /// Each with its column.
    feeds: Vec<(i32, (Slot, Port))>,
    fetches: Vec<(i32, (Slot, Port))>,
}

impl Reader {
    fn block(&mut self, number: usize, depth: usize) -> Result<Block> {
        limits::NESTING.check(depth)?;
        let Some(block) = self.unread.get_mut(number).and_then(Option::take) else {
            bail!(Model, "block {number} is missing, or used twice")
        };
        let mut nodes = Vec::new();
        for operator in block.operators {
            let column = operator.attributes.iter().find(|own| own.name == "col").and_then(|own| own.int).unwrap_or(0);
            match operator.name.as_str() {
                "feed" => self.port(&operator.outputs).map(|port| self.feeds.push((column, port)))?,
                "fetch" => self.port(&operator.inputs).map(|port| self.fetches.push((column, port)))?,
                _ => nodes.extend(self.node(operator, depth)?),
            }
        }
        Ok(Block { nodes, ..Block::default() })
    }

    fn port(&mut self, links: &[proto::Link]) -> Result<(Slot, Port)> {
        let name = links.iter().flat_map(|link| &link.variables).next().map_or("", String::as_str);
        let Some(tensor) = self.declared.get(name) else { bail!(Model, "{name:?} is not declared as a tensor") };
        Ok((self.program.slot(name), program::port(name, program::dtype(tensor.dtype)?, tensor.sizes.iter().copied())?))
    }

    fn node(&mut self, message: proto::Operator, depth: usize) -> Result<Option<Node>> {
        let proto::Operator { mut inputs, outputs, name, attributes } = message;
        let numbers = attributes.iter().filter_map(|attribute| attribute.block);
        let blocks = numbers.map(|number| self.block(number as usize, depth + 1)).collect::<Result<_>>()?;
        let Some(operator) = self.program.operator(&name)? else { return Ok(None) };

        let mut settings = HashMap::new();
        for attribute in attributes {
            let variables = Vec::from_iter(attribute.variable.iter().chain(&attribute.variables).cloned());
            if variables.is_empty() {
                // Of several names for one attribute, the unused ones are empty.
                let (name, value) = (operator.usual_name(&attribute.name).to_owned(), value(attribute));
                settings
                    .extend((!matches!(&value, Attribute::Numbers(all) if all.is_empty())).then_some((name, value)));
            } else {
                inputs.push(proto::Link { role: attribute.name, variables });
            }
        }
        let mut operands = Vec::new();
        for (usual, aliases) in operator.arguments() {
            let given = aliases.map(|alias| variables(&inputs, alias)).find(|variables| !variables.is_empty());
            operands.extend(given.unwrap_or_default().iter().map(|variable| (usual, self.program.slot(variable))));
        }
        let results = Vec::from_iter(RESULT_ROLES.iter().flat_map(|role| variables(&outputs, role)));
        let origin = results.first().map_or_else(|| name.clone(), |first| format!("{name} {first:?}")).into();
        let results = results.iter().map(|variable| self.program.slot(variable)).collect();
        Ok(Some(Node { operator, origin, operands, attributes: settings, results, blocks }))
    }
}

fn variables<'a>(links: &'a [proto::Link], role: &str) -> &'a [String] {
    links.iter().find(|link| link.role == role).map_or(&[], |link| &link.variables)
}

fn value(own: proto::Attribute) -> Attribute {
    let ints = own.int.into_iter().chain(own.ints).map(i64::from).chain(own.long).chain(own.longs);
    let reals = own.float.into_iter().chain(own.floats).map(f64::from).chain(own.double).chain(own.doubles);
    let flags = own.flag.into_iter().chain(own.flags);
    let scalar = |any: proto::Scalar| any.real.map_or((any.int | i64::from(any.flag)).into(), Scalar::from);
    let scalars = own.scalar.into_iter().chain(own.scalars).map(scalar);
    let numbers = ints.map(Scalar::from).chain(reals.map(Scalar::from)).chain(flags.map(Scalar::from)).chain(scalars);
    own.text.map_or_else(|| Attribute::Numbers(numbers.collect()), Attribute::Text)
}
