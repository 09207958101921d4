//! One graph as a list of steps, and the plan of the memory that they work in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::Range;

use corten_compile::{Arena, Block};
use corten_ir::{ErrorKind, Graph, Op, Result, Value, ensure, evaluate_shape};

use crate::element::{self, Writer};
use crate::prepare::{is_quantized, prepare};
use crate::scalar::{literal, rust_type};
use crate::tables::Tables;
use crate::{REFUSAL, schedule};

/// As in the runtime.
pub(crate) const ALIGNMENT: usize = 8;

struct Step {
    result: Value,
    reads: BTreeSet<Value>,
    lines: Vec<String>,
}

pub(crate) struct Program {
    name: &'static str,
    step_count: usize,
    /// The steps' functions.
    pub steps: String,
    pub bytes: usize,
    pub inputs: Vec<Range<usize>>,
    pub outputs: Vec<Range<usize>>,
}

/// A graph's inputs, which were added in order.
pub(crate) fn inputs_of(graph: &Graph) -> Vec<Value> {
    graph.values().filter(|&value| matches!(graph[value].op, Op::Input(_))).collect()
}

fn count(graph: &Graph, value: Value) -> usize {
    evaluate_shape(graph.shape(value), &[]).iter().product()
}

impl Program {
    /// If anything has no loop, the error lists it all.
    pub fn of(source: &Graph, name: &'static str, tables: &mut Tables) -> Result<Self> {
        let mut graph = prepare(source)?;
        // Rewriting drops the inputs that nothing reads, but the caller still writes them.
        let inputs = inputs_of(source).into_iter().enumerate();
        let inputs = Vec::from_iter(inputs.map(|(number, input)| graph.input(number, source[input].ty.clone())));
        let (stored, is_precise) = (schedule::stored(&graph), is_quantized(&graph));

        let (mut steps, mut lacking) = (Vec::new(), BTreeMap::new());
        for result in graph.values().filter(|value| stored[value.index()] && !inputs.contains(value)) {
            let reads = BTreeSet::new();
            match step(Writer { graph: &mut graph, stored: &stored, tables, is_precise, reads, names: 0 }, result) {
                Ok(step) => steps.push(step),
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    lacking.entry(error.to_string()).or_insert(graph[result].origin.clone());
                }
                Err(error) => return Err(error),
            }
        }
        let ports = inputs.iter().chain(&graph.outputs).filter_map(|&port| rust_type(graph.dtype(port)).err());
        lacking.extend(ports.map(|error| (error.to_string(), None)));
        let lines =
            lacking.iter().map(|(what, place)| place.as_ref().map_or(what.clone(), |at| format!("{what}, near {at}")));
        ensure!(lacking.is_empty(), Unsupported, "{REFUSAL}\n  {}", Vec::from_iter(lines).join("\n  "));

        let (places, bytes) = plan(&graph, &inputs, &steps)?;
        let mut text = String::new();
        for (number, step) in steps.iter().enumerate() {
            text += &function(&graph, step, &format!("{name}_{number}"), &places)?;
        }
        let [inputs, outputs] =
            [&inputs, &graph.outputs].map(|all| all.iter().map(|port| places[port].clone()).collect());
        Ok(Self { name, step_count: steps.len(), steps: text, bytes, inputs, outputs })
    }

    pub fn calls(&self) -> String {
        (0..self.step_count).map(|number| format!("    {}_{number}(buffer)?;\n", self.name)).collect()
    }

    /// As [`Self::calls`], with the inputs taken from `given` and the outputs left in `returned`.
    pub fn calls_between(&self, given: &[Range<usize>], returned: &[Range<usize>]) -> String {
        let copies = |from: &[Range<usize>], to: &[Range<usize>]| -> String {
            from.iter().zip(to).map(|(from, to)| format!("    buffer.copy_within({from:?}, {});\n", to.start)).collect()
        };
        let all = copies(given, &self.inputs) + &self.calls() + &copies(&self.outputs, returned);
        all.lines().map(|line| format!("    {line}\n")).collect()
    }
}

fn step(mut writer: Writer, result: Value) -> Result<Step> {
    let (node, mut block, mut lines) = (writer.graph[result].clone(), element::Block::default(), Vec::new());
    let (dtype, ty) = (node.ty.dtype, rust_type(node.ty.dtype)?);
    if count(writer.graph, result) > 0 {
        let element = format!("*element = {};", writer.compute(&mut block, result, "i")?);
        let body = block.lines.iter().map(String::as_str).chain(element.lines());
        lines.push("for (i, element) in result.iter_mut().enumerate() {".to_owned());
        lines.extend(body.map(|line| format!("    {line}")).chain(["}".to_owned()]));
    }
    let on_rows = match node.op {
        _ if node.is_constant => None,
        Op::Softmax => Some("softmax(row)".to_owned()),
        Op::Norm { centered, epsilon } => Some(format!("norm(row, {centered}, {})", literal(epsilon.0.into(), dtype)?)),
        _ => None,
    };
    if let (Some(call), Some(len)) = (on_rows, evaluate_shape(&node.ty.shape, &[]).last()) {
        lines.push(format!("result.chunks_mut({len}).for_each(|row| Layers::<{ty}>::{call});"));
    }
    Ok(Step { result, reads: writer.reads, lines })
}

/// Where each stored value lies, and the size of the whole.
fn plan(graph: &Graph, inputs: &[Value], steps: &[Step]) -> Result<(BTreeMap<Value, Range<usize>>, usize)> {
    let mut last_uses = BTreeMap::new();
    for (time, step) in (1..).zip(steps) {
        last_uses.extend(step.reads.iter().map(|&read| (read, time)));
    }
    last_uses.extend(graph.outputs.iter().map(|&output| (output, steps.len())));
    let births = inputs.iter().map(|&input| (0, input)).chain((1..).zip(steps.iter().map(|step| step.result)));
    let block = |(first, value): (usize, Value)| {
        let bytes = count(graph, value) * graph.dtype(value).size();
        (value, Block { bytes, first, last: last_uses.get(&value).copied().unwrap_or(first) })
    };
    let (values, blocks): (Vec<Value>, Vec<Block>) = births.map(block).unzip();
    let arena = Arena::plan(&blocks, ALIGNMENT)?;
    arena.check(&blocks)?;
    let places = arena.offsets.iter().zip(&blocks).map(|(&start, block)| start..start + block.bytes);
    Ok((values.into_iter().zip(places).collect(), arena.bytes))
}

fn function(graph: &Graph, step: &Step, name: &str, places: &BTreeMap<Value, Range<usize>>) -> Result<String> {
    let generics = |value: Value| rust_type(graph.dtype(value)).map(|ty| format!("<{ty}, {}>", count(graph, value)));
    let origin = graph[step.result].origin.as_deref().unwrap_or_default();
    let mut text = format!("\n// {}\n#[inline(never)]\n", origin.escape_debug());
    let _ = writeln!(text, "fn {name}(buffer: &mut [u8]) -> Result<()> {{");
    let (result, start) = (generics(step.result)?, places[&step.result].start);
    let _ = writeln!(text, "    let (others, result) = split::{result}(buffer, {start});");
    for &read in &step.reads {
        let _ =
            writeln!(text, "    let t{} = others.tensor::{}({});", read.index(), generics(read)?, places[&read].start);
    }
    text.extend(step.lines.iter().map(|line| format!("    {line}\n")));
    Ok(text + "    Ok(())\n}\n")
}
