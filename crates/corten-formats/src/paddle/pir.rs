//! Reads PIR's JSON, in which operators take numbered values by position.

use corten_ir::{DType, Port, Result, Scalar, bail, ensure, error};
use serde_json::Value as Json;

use super::program::{self, Attribute, Block, Node, Program, Slot};

const NEWEST_VERSION: i64 = 4;

pub fn is_pir(file: &[u8]) -> bool {
    let head = String::from_utf8_lossy(&file[..file.len().min(256)]);
    head.trim_start_matches('\u{feff}').trim_start().starts_with('{') && head.contains("\"base_code\"")
}

pub fn read(file: &[u8]) -> Result<Program> {
    let file: Json = serde_json::from_slice(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)).map_err(
        |cause| match cause.to_string().starts_with("recursion limit") {
            true => error!(Model, "the Paddle file nests its JSON over 128 deep, which is about 18 blocks"),
            false => program::damaged(cause),
        },
    )?;
    let version = file["base_code"]["version"].as_i64().unwrap_or(0);
    ensure!(version <= NEWEST_VERSION, Unsupported, "PIR version {version}; Corten reads up to {NEWEST_VERSION}");
    let mut program = Program::default();
    program.metadata.push(("pir_version".into(), version.to_string()));
    program.main = block(&mut program, &file["program"]["regions"][0]["blocks"][0])?;
    Ok(program)
}

fn items(list: &Json) -> &[Json] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

fn slots(program: &mut Program, values: &Json, key: &str) -> Vec<Slot> {
    items(values).iter().map(|value| program.slot(&value[key])).collect()
}

fn block(program: &mut Program, json: &Json) -> Result<Block> {
    let mut block = Block { arguments: slots(program, &json["args"], "#"), ..Block::default() };
    for operator in items(&json["ops"]) {
        match text(&operator["#"]) {
            "p" => {
                let slot = program.slot(&operator["O"]["%"]);
                program.parameters.insert(text(&operator["A"][3]).to_owned(), slot);
            }
            "1.data" | "1.feed" => port(program, operator, "O").map(|port| program.inputs.push(port))?,
            "1.fetch" => port(program, operator, "I").map(|port| program.outputs.push(port))?,
            "2.yield" => block.yields = slots(program, &operator["I"], "%"),
            _ => block.nodes.extend(node(program, operator)?),
        }
    }
    Ok(block)
}

/// `side` says whether the value is the operator's operand or its result.
fn port(program: &mut Program, operator: &Json, side: &str) -> Result<(Slot, Port)> {
    let name = items(&operator["A"]).iter().find(|own| own["N"] == "name").map_or("", |own| text(&own["AT"]["D"]));
    let declared = &operator["O"][0]["TT"]["D"];
    let dtype = match text(&declared[0]["#"]).trim_start_matches("0.t_") {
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
    let sizes = items(&declared[1]).iter().map(|size| size.as_i64().unwrap_or(-1));
    Ok((program.slot(&operator[side][0]["%"]), program::port(name, dtype, sizes)?))
}

fn node(program: &mut Program, json: &Json) -> Result<Option<Node>> {
    let regions = items(&json["regions"]).iter();
    let blocks = regions.map(|region| block(program, &region["blocks"][0])).collect::<Result<_>>()?;
    // A trailing underscore marks the form that works in place.
    let name = match text(&json["#"]).split_once('.') {
        Some(("0", "split")) => "combine",
        Some(("1", name) | ("0", name @ "combine")) => name.trim_end_matches('_'),
        _ => text(&json["#"]),
    };
    let Some(operator) = program.operator(name)? else { return Ok(None) };
    // The last name takes all further operands. Value 0 is an absent one.
    let names = Vec::from_iter(operator.arguments().map(|(usual, _)| usual));
    let given = items(&json["I"]).iter().zip(names.iter().chain(names.last().into_iter().cycle()));
    let operands = given.filter(|(value, _)| value["%"] != 0).map(|(value, &name)| (name, program.slot(&value["%"])));
    let attributes = items(&json["A"]).iter().map(|own| (text(&own["N"]).to_owned(), attribute(&own["AT"])));
    Ok(Some(Node {
        operator,
        origin: format!("{name} %{}", json["O"][0]["%"]).into(),
        operands: operands.collect(),
        attributes: attributes.collect(),
        results: slots(program, &json["O"], "%"),
        blocks,
    }))
}

fn attribute(json: &Json) -> Attribute {
    json["D"].as_str().map_or_else(|| Attribute::Numbers(numbers(json)), |text| Attribute::Text(text.to_owned()))
}

/// All numbers in an attribute, whatever their width and nesting.
fn numbers(json: &Json) -> Vec<Scalar> {
    match json {
        Json::Bool(flag) => vec![(*flag).into()],
        Json::Number(number) => Vec::from_iter(number.as_i64().map(Scalar::from).or(number.as_f64().map(Scalar::from))),
        Json::Array(all) => all.iter().flat_map(numbers).collect(),
        // JSON has no infinities and no NaN, so those are spelled out.
        Json::Object(_) => text(&json["VD"]).parse::<f64>().map_or_else(|_| numbers(&json["D"]), |x| vec![x.into()]),
        Json::Null | Json::String(_) => Vec::new(),
    }
}
