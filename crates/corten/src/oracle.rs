//! Computes values of a half-built graph, for the sizes that depend on them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::{Backend, Plan, extract};
use corten_ir::{DType, Graph, Guards, Op, Result, Tensor, Value};

use crate::planner::compile;

pub(crate) struct Oracle {
    inputs: Vec<Tensor>,
    backends: Vec<Arc<dyn Backend>>,
    /// The call's symbols as far as an earlier plan has read them.
    symbols: Vec<i64>,
    computed: HashSet<Value>,
    kept: HashMap<Value, Tensor>,
    /// Kept until the real plan is made, which then finds their weights already packed.
    trials: Vec<Plan>,
}

impl Oracle {
    pub fn new(inputs: &[Tensor], backends: &[Arc<dyn Backend>], symbols: &[i64]) -> Self {
        let (inputs, backends, symbols) = (inputs.to_vec(), backends.to_vec(), symbols.to_vec());
        Self { inputs, backends, symbols, computed: HashSet::new(), kept: HashMap::new(), trials: Vec::new() }
    }

    /// The elements of `value`, an integer tensor.
    pub fn answer(&mut self, graph: &Graph, value: Value) -> Result<Tensor> {
        let symbols = graph.call_symbols();
        let count = graph.count(value).evaluate(symbols) as usize;
        if let Some(read) = self.symbols.get(symbols.len()..symbols.len() + count) {
            return Tensor::from_fn(DType::I64, &[count], |index| read[index].into());
        }
        if let Some(tensor) = self.at_hand(graph, value) {
            return Ok(tensor.clone());
        }
        let wanted = self.worth_keeping(graph, value);
        let mut trial = graph.sibling();
        trial.guards = Guards::default();
        let inputs = extract(graph, &wanted, |value| self.at_hand(graph, value).is_some(), &mut trial)?;
        let inputs: Vec<Tensor> = inputs.iter().filter_map(|&input| self.at_hand(graph, input).cloned()).collect();
        let plan = compile(&trial, inputs.len(), &self.backends)?;
        let results = plan.run(symbols, &inputs)?.expect("a plan that reads nothing always finishes");
        self.kept.extend(wanted.into_iter().zip(results));
        self.trials.push(plan);
        Ok(self.kept[&value].clone())
    }

    fn at_hand(&self, graph: &Graph, value: Value) -> Option<&Tensor> {
        if let Op::Input(number) = graph[value].op { self.inputs.get(number) } else { self.kept.get(&value) }
    }

    /// `value`, and what its new nodes take from older ones, such as a loop's state.
    ///
    /// Those are computed a second time now, and never again. Keeping everything would defeat fusion; keeping nothing
    /// would make a loop's lowering quadratic.
    fn worth_keeping(&mut self, graph: &Graph, value: Value) -> Vec<Value> {
        let (mut wanted, mut fresh, mut pending) = (vec![value], HashSet::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if graph[next].is_constant || self.at_hand(graph, next).is_some() || !fresh.insert(next) {
                continue;
            }
            if !self.computed.contains(&next) || matches!(graph[next].op, Op::View(_) | Op::Sizes(_)) {
                pending.extend(&graph[next].inputs);
            } else if next != value {
                wanted.push(next);
            }
        }
        self.computed.extend(fresh);
        wanted
    }
}
