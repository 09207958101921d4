//! A model in Graphviz's language, before and after it is optimised.

use std::collections::{BTreeMap, HashMap};

use clap::ValueEnum;
use corten::Port;
use corten_ir::{Graph, Op, Value, evaluate_shape};

use crate::steps::Step;
use crate::text::{clipped, printable};

const STYLE: &str = r##"  graph [fontname=Helvetica, ranksep=0.3];
  node [fontname=Helvetica, fontsize=11, shape=box, style="filled,rounded", color="#8a93a1"];
  edge [fontname=Helvetica, fontsize=9, color="#667080"];
"##;
/// For what only moves data, for maps, for other layers, and for products.
const COLOURS: [&str; 4] = ["#eceef1", "#fde3c3", "#c8e9d5", "#bcd4f6"];
const MOST_SOURCES: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Stage {
    /// The file's own operators
    Before,
    /// The steps that run them
    After,
    /// The two side by side
    #[default]
    Both,
}

/// A box of the drawing, and the file's operators that it stands for.
struct Cell<'a> {
    lines: Vec<String>,
    operators: Vec<&'a str>,
}

/// Weights and the arithmetic of shapes are left out.
pub(super) fn draw(graph: &Graph, steps: &[Step], ports: [&[Port]; 2], stage: Stage) -> String {
    let needed = graph.needed_by(graph.results());
    let is_shown = |value: &Value| {
        needed[value.index()] && !graph[*value].is_constant && !matches!(graph[*value].op, Op::Sizes(_))
    };
    let values = Vec::from_iter(graph.values().filter(is_shown));
    let (mut operators, mut colours) = (Vec::new(), HashMap::new());
    for (origin, op) in values.iter().filter_map(|&value| Some((origin(graph, value)?, &graph[value].op))) {
        let colour = colours.entry(origin).or_insert_with(|| {
            operators.push(Cell { lines: origin.splitn(2, ' ').map(str::to_owned).collect(), operators: vec![origin] });
            0
        });
        *colour = weight(op).max(*colour);
    }
    let steps = Vec::from_iter(steps.iter().enumerate().map(|(number, step)| {
        let mut lines = vec![format!("{number} on {}: {}", step.backend, step.short_kernel())];
        lines.extend(step.sources.iter().take(MOST_SOURCES).cloned());
        lines.extend(
            (step.sources.len() > MOST_SOURCES).then(|| format!("and {} more", step.sources.len() - MOST_SOURCES)),
        );
        Cell { lines, operators: step.sources.iter().map(String::as_str).collect() }
    }));

    let drawing = Drawing { graph, values, colours, ports };
    let both = [(Stage::Before, "before", operators), (Stage::After, "after", steps)];
    let wanted = both.iter().filter(|(own, ..)| [*own, Stage::Both].contains(&stage));
    format!(
        "digraph model {{\n{STYLE}{}}}\n",
        wanted.map(|(_, id, cells)| drawing.cluster(id, cells)).collect::<String>()
    )
}

fn origin(graph: &Graph, value: Value) -> Option<&str> {
    graph[value].origin.as_deref().filter(|_| !matches!(graph[value].op, Op::Input(_)))
}

fn weight(op: &Op) -> usize {
    match op {
        _ if op.is_heavy() => 3,
        Op::Map(_) => 1,
        Op::View(_) => 0,
        _ => 2,
    }
}

/// Lines as one quoted label.
fn label(lines: &[String]) -> String {
    let escape =
        |line: &String| printable(&clipped(line, 60)).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("label=\"{}\"", Vec::from_iter(lines.iter().map(escape)).join("\\n"))
}

struct Drawing<'a> {
    graph: &'a Graph,
    values: Vec<Value>,
    colours: HashMap<&'a str, usize>,
    ports: [&'a [Port]; 2],
}

impl Drawing<'_> {
    /// Joins the cells as the imported graph joins their operators.
    fn cluster(&self, id: &str, cells: &[Cell]) -> String {
        let (graph, [inputs, outputs]) = (self.graph, self.ports);
        let (mut boxes, mut edges) = (Vec::new(), BTreeMap::new());
        // The first and the last box of each operator.
        let mut spans: HashMap<&str, (usize, usize)> = HashMap::new();
        for (number, cell) in cells.iter().enumerate() {
            let colour = cell.operators.iter().filter_map(|name| self.colours.get(name)).max().unwrap_or(&0);
            boxes.push(format!("{}, fillcolor=\"{}\"", label(&cell.lines), COLOURS[*colour]));
            for operator in &cell.operators {
                let (_, last) = spans.entry(operator).or_insert((number, number));
                edges.insert((std::mem::replace(last, number), number), None);
            }
        }
        let mut port = |ports: &[Port], number: usize, word: &str| {
            // Ports that may be absent or hold several tensors do not line up with the graph's.
            let is_plain = |port: &&Port| !port.is_sequence && !port.is_optional;
            let name = ports.iter().take_while(is_plain).nth(number).map(|port| port.name.clone());
            let text = label(&[name.unwrap_or_else(|| format!("{word} {number}"))]);
            boxes.push(format!("{text}, shape=ellipse, fillcolor=white"));
            boxes.len() - 1
        };
        // The box that each value comes out of. An operator that no step needs passes on that of its input.
        let mut holders: HashMap<Value, usize> = HashMap::new();
        for &value in &self.values {
            let read =
                Vec::from_iter(graph[value].inputs.iter().filter_map(|input| Some((*input, *holders.get(input)?))));
            let holder = match (&graph[value].op, origin(graph, value).and_then(|name| spans.get(name))) {
                (Op::Input(number), _) => Some(port(inputs, *number, "input")),
                (_, Some(&(first, last))) => {
                    let is_earlier = |&&(_, from): &&(Value, usize)| from < first || from >= cells.len();
                    edges.extend(read.iter().filter(is_earlier).map(|&(input, from)| ((from, first), Some(input))));
                    Some(last)
                }
                (_, None) => read.first().map(|&(_, from)| from),
            };
            holders.extend(holder.map(|holder| (value, holder)));
        }
        for (number, &output) in graph.outputs.iter().enumerate() {
            let to = port(outputs, number, "output");
            edges.extend(holders.get(&output).map(|&from| ((from, to), Some(output))));
        }

        let ty =
            |value| format!(" {} {:?}", graph.dtype(value), evaluate_shape(graph.shape(value), graph.call_symbols()));
        let boxes = boxes.iter().enumerate().map(|(number, text)| format!("    {id}{number} [{text}];\n"));
        let edges = edges.into_iter().filter(|((from, to), _)| from != to).map(|((from, to), value)| {
            format!("    {id}{from} -> {id}{to} [{}];\n", label(&Vec::from_iter(value.map(ty))))
        });
        format!(
            "  subgraph cluster_{id} {{\n    label=\"{id} optimising\";\n{}  }}\n",
            boxes.chain(edges).collect::<String>()
        )
    }
}
