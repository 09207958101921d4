//! Reads PIR's JSON, in which operators take numbered values by position.

use std::collections::HashMap;

use corten_ir::{DType, Port, Result, Scalar, bail, ensure, limits};
use serde_json::value::RawValue;

use super::json::{self, Tagged, list, parse};
use super::program::{self, Attribute, Block, Node, Program, Slot};

const NEWEST_VERSION: i64 = 4;
/// Each level reads its text again. A list of lists of numbers has four.
const DEEPEST_ATTRIBUTE: usize = 8;

pub fn is_pir(file: &[u8]) -> bool {
    let head = String::from_utf8_lossy(&file[..file.len().min(256)]);
    head.trim_start_matches('\u{feff}').trim_start().starts_with('{') && head.contains("\"base_code\"")
}

pub fn read(file: &[u8]) -> Result<Program> {
    limits::PIR_BYTES.check(file.len())?;
    let file: json::File = parse(str::from_utf8(file).map_err(program::damaged)?.trim_start_matches('\u{feff}'))?;
    let version = file.base_code.version;
    ensure!(version <= NEWEST_VERSION, Unsupported, "PIR version {version}; Corten reads up to {NEWEST_VERSION}");
    let mut program = Program::default();
    program.metadata.push(("pir_version".into(), version.to_string()));
    let main = parse::<json::Program>(file.program.get())?.regions.into_iter().next();
    program.main = block(&mut program, main.ok_or_else(|| program::damaged("it has no region"))?)?;
    Ok(program)
}

fn slots(program: &mut Program, values: &[json::Value]) -> Vec<Slot> {
    values.iter().map(|value| program.slot(value.number)).collect()
}

/// A region has one block, or none if it is an absent branch.
fn block(program: &mut Program, region: json::Region) -> Result<Block> {
    let json = region.blocks.into_iter().next().unwrap_or_default();
    let mut block = Block { arguments: slots(program, &json.args), ..Block::default() };
    for operator in json.ops {
        match operator.name.as_str() {
            "p" => parameter(program, &operator)?,
            "1.data" | "1.feed" => port(program, &operator).map(|port| program.inputs.push(port))?,
            "1.fetch" => port(program, &operator).map(|port| program.outputs.push(port))?,
            "2.yield" => block.yields = slots(program, &operator.operands),
            _ => block.nodes.extend(node(program, operator)?),
        }
    }
    Ok(block)
}

fn parameter(program: &mut Program, operator: &json::Operator) -> Result<()> {
    let (Some(name), Some(result)) = (list::<&RawValue>(operator.attributes)?.get(3).copied(), operator.results) else {
        return Err(program::damaged("a parameter lacks its name or its result"));
    };
    let slot = program.slot(parse::<json::Value>(result.get())?.number);
    program.parameters.insert(parse(name.get())?, slot);
    Ok(())
}

/// An input is its operator's result, and an output its operator's operand.
fn port(program: &mut Program, operator: &json::Operator) -> Result<(Slot, Port)> {
    let name =
        if let Some(Attribute::Text(name)) = attributes(operator)?.remove("name") { name } else { String::new() };
    let Some(result) = list::<json::Declared>(operator.results)?.pop() else { bail!(Model, "{name:?} has no type") };
    let [element, sizes, ..] = list::<&RawValue>(result.ty.data)?[..] else {
        bail!(Unsupported, "{name:?} is no tensor")
    };
    let dtype = match parse::<Tagged>(element.get())?.kind.trim_start_matches("0.t_") {
        "bool" => DType::Bool,
        "ui8" => DType::U8,
        "i8" => DType::I8,
        "i16" => DType::I16,
        "i32" => DType::I32,
        "i64" => DType::I64,
        "f16" => DType::F16,
        "bf16" => DType::BF16,
        "f32" => DType::F32,
        "f64" => DType::F64,
        other => bail!(Unsupported, "{name:?} has the type {other:?}"),
    };
    let number = operator.operands.first().map_or(result.number, |operand| operand.number);
    Ok((program.slot(number), program::port(&name, dtype, list(Some(sizes))?.into_iter())?))
}

fn node(program: &mut Program, mut json: json::Operator) -> Result<Option<Node>> {
    let blocks = json.regions.drain(..).map(|region| block(program, region)).collect::<Result<_>>()?;
    // A trailing underscore marks the form that works in place.
    let name = match json.name.split_once('.') {
        Some(("0", "split")) => "combine",
        Some(("1", name) | ("0", name @ "combine")) => name.trim_end_matches('_'),
        _ => &json.name,
    };
    let Some(operator) = program.operator(name)? else { return Ok(None) };
    // The last name takes all further operands. Value 0 is an absent one.
    let names = Vec::from_iter(operator.arguments().map(|(usual, _)| usual));
    let given = json.operands.iter().zip(names.iter().chain(names.last().into_iter().cycle()));
    let operands =
        given.filter(|(value, _)| value.number != 0).map(|(value, &name)| (name, program.slot(value.number)));
    let results: Vec<json::Value> = list(json.results)?;
    Ok(Some(Node {
        operator,
        origin: results.first().map_or_else(|| name.to_owned(), |first| format!("{name} %{}", first.number)).into(),
        operands: operands.collect(),
        attributes: attributes(&json)?,
        results: slots(program, &results),
        blocks,
    }))
}

fn attributes(operator: &json::Operator) -> Result<HashMap<String, Attribute>> {
    let read = |json::Attribute { name, value }| {
        if let Some(text) = value.data.filter(|data| data.get().starts_with('"')) {
            return Ok((name, Attribute::Text(parse(text.get())?)));
        }
        let mut numbers = Vec::new();
        collect_numbers(value.content(), 0, &mut numbers).map(|()| (name, Attribute::Numbers(numbers)))
    };
    list(operator.attributes)?.into_iter().map(read).collect()
}

/// All numbers in an attribute, whatever their width and nesting.
fn collect_numbers(json: &str, depth: usize, numbers: &mut Vec<Scalar>) -> Result<()> {
    ensure!(depth <= DEEPEST_ATTRIBUTE, Model, "the Paddle file nests an attribute over {DEEPEST_ATTRIBUTE} deep");
    match json.as_bytes() {
        [b'[', ..] => {
            for item in parse::<Vec<&RawValue>>(json)? {
                collect_numbers(item.get(), depth + 1, numbers)?;
            }
        }
        [b'{', ..] => collect_numbers(parse::<Tagged>(json)?.content(), depth + 1, numbers)?,
        _ if let Ok(flag) = json.parse::<bool>() => numbers.push(flag.into()),
        _ => numbers.extend(program::number(json)),
    }
    Ok(())
}
