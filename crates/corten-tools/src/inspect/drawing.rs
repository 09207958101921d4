//! A model in Graphviz's language, before and after it is optimised.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use clap::ValueEnum;
use corten::{Explanation, Port};
use corten_ir::{Graph, Op, Value, evaluate_shape};

use crate::text::{clipped, printable};

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Stage {
    /// The file's own operators
    Before,
    /// The primitives that the backends are given
    After,
    /// The two side by side
    #[default]
    Both,
}

/// Lines as one quoted label.
fn label<'a>(lines: impl IntoIterator<Item = &'a str>) -> String {
    let escape = |line| printable(&clipped(line, 48)).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", Vec::from_iter(lines.into_iter().filter(|line| !line.is_empty()).map(escape)).join("\\n"))
}

fn colour(op: &Op) -> (u8, &'static str) {
    match op {
        Op::MatMul | Op::Conv { .. } | Op::IntegerProduct(_) | Op::Attention { .. } | Op::Recurrent { .. } => {
            (3, "#bcd4f6")
        }
        Op::Map(_) => (1, "#fde3c3"),
        Op::View(_) => (0, "#eceef1"),
        _ => (2, "#c8e9d5"),
    }
}

/// Weights and the arithmetic of shapes are left out.
pub(super) fn draw(explanation: &Explanation, ports: [&[Port]; 2], stage: Stage) -> String {
    let mut dot = "digraph model {\n  graph [fontname=Helvetica, ranksep=0.3];\n".to_owned();
    dot += "  node [fontname=Helvetica, fontsize=11, shape=box, style=\"filled,rounded\", color=\"#8a93a1\"];\n";
    dot += "  edge [fontname=Helvetica, fontsize=9, color=\"#667080\"];\n";
    for (graph, own, title) in [
        (&explanation.imported, Stage::Before, "before optimising"),
        (&explanation.optimized, Stage::After, "after optimising"),
    ] {
        if [own, Stage::Both].contains(&stage) {
            let id = if own == Stage::Before { "before" } else { "after" };
            let body = cluster(graph, ports, id, own == Stage::Before);
            let _ = write!(dot, "  subgraph cluster_{id} {{\n    label=\"{title}\";\n{body}  }}\n");
        }
    }
    dot + "}\n"
}

/// With `by_operator`, the primitives that came from one of the file's operators share a box.
fn cluster(graph: &Graph, [inputs, outputs]: [&[Port]; 2], id: &str, by_operator: bool) -> String {
    let needed = graph.needed_by(graph.results());
    let is_shown = |value: &Value| {
        needed[value.index()] && !graph[*value].is_constant && !matches!(graph[*value].op, Op::Sizes(_))
    };
    // The first value of each value's box, and the weightiest.
    let (mut boxes, mut hearts) = (HashMap::<Value, Value>::new(), Vec::<(Value, Value)>::new());
    for value in graph.values().filter(is_shown) {
        let origin = graph[value].origin.as_ref().filter(|_| by_operator && !matches!(graph[value].op, Op::Input(_)));
        match hearts.last_mut().filter(|(first, _)| origin.is_some() && graph[*first].origin.as_ref() == origin) {
            Some((_, heart)) if colour(&graph[value].op) > colour(&graph[*heart].op) => *heart = value,
            Some(_) => {}
            None => hearts.push((value, value)),
        }
        boxes.insert(value, hearts[hearts.len() - 1].0);
    }
    let name = |value: Value| format!("{id}{}", boxes[&value].index());
    let ty = |value| {
        label([&*format!(" {} {:?}", graph.dtype(value), evaluate_shape(graph.shape(value), graph.call_symbols()))])
    };
    // Ports that may be absent or hold several tensors do not line up with the graph's.
    let port = |ports: &[Port], number: usize, word: &str| {
        let named =
            ports.get(number).filter(|_| ports[..=number].iter().all(|port| !port.is_sequence && !port.is_optional));
        let text = named.map_or_else(|| format!("{word} {number}"), |port| port.name.clone());
        format!("label={}, shape=ellipse, fillcolor=white", label([&*text]))
    };

    let mut lines = Vec::new();
    for &(first, heart) in &hearts {
        let (op, origin) = (&graph[heart].op, graph[heart].origin.as_deref().unwrap_or_default());
        let text = match op {
            Op::Input(number) => {
                lines.push(format!("{} [{}]", name(first), port(inputs, *number, "input")));
                continue;
            }
            _ if by_operator => label(origin.splitn(2, ' ')),
            Op::Map(expr) => label([&*format!("map ({})", expr.summary()), origin]),
            Op::Conv { window, .. } | Op::Pool { window, .. } => {
                label([&*format!("{} {:?}", op.name(), window.kernel), origin])
            }
            _ => label([op.name(), origin]),
        };
        lines.push(format!("{} [label={text}, fillcolor=\"{}\"]", name(first), colour(op).1));
    }
    let mut edges = BTreeSet::new();
    for value in graph.values().filter(is_shown) {
        for &input in graph[value].inputs.iter().filter(|&input| is_shown(input) && boxes[input] != boxes[&value]) {
            if edges.insert((boxes[&input], boxes[&value])) {
                lines.push(format!("{} -> {} [label={}]", name(input), name(value), ty(input)));
            }
        }
    }
    for (number, output) in graph.outputs.iter().enumerate() {
        lines.push(format!("{id}_output{number} [{}]", port(outputs, number, "output")));
        lines.extend(
            is_shown(output).then(|| format!("{} -> {id}_output{number} [label={}]", name(*output), ty(*output))),
        );
    }
    lines.iter().map(|line| format!("    {line};\n")).collect()
}
