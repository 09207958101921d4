//! Recurrent layers. A cell is written as formulas over lanes, and runs as one [`Op::Recurrent`](corten_ir::Op).

use corten_ir::{CellStep, DType, Dim, Formula, Graph, Math, Result, Type, Value};

use super::shapes::{fit, flip, pick, sizes, split_axis, stack};

/// Applies one of a cell's activations.
pub type Activation<'a> = &'a dyn Fn(Value) -> Formula;

/// The gates are in the order of the weights' columns.
pub enum Cell<'a> {
    /// One gate.
    Plain(Activation<'a>),
    /// Update, reset and candidate gates.
    Gru {
        gate: Activation<'a>,
        candidate: Activation<'a>,
        /// With a bias `[width]`, the reset gate scales the candidate's product and that bias; else it scales the state.
        late_reset: Option<Value>,
    },
    /// Input, output, forget and candidate gates.
    Lstm {
        gate: Activation<'a>,
        candidate: Activation<'a>,
        output: Activation<'a>,
        /// `[3 * width]`: what the first three gates see of the memory.
        peepholes: Option<Value>,
        /// The forget gate is one minus the input gate.
        coupled: bool,
        /// Bounds the magnitude of the memory.
        memory_clip: Option<f64>,
    },
}

/// One direction of a layer.
pub struct Layer<'a> {
    pub cell: Cell<'a>,
    /// `[steps, batch, gates * width]`: the input times its weights, plus the bias.
    pub projected: Value,
    /// `[width, gates * width]`.
    pub weights: Value,
    /// Each `[batch, width]`: the output, and an LSTM's memory.
    pub states: Vec<Value>,
    /// `[batch]`: how many steps count. Later outputs are zero.
    pub lengths: Option<Value>,
    /// Bounds the magnitude of every gate before its activation.
    pub clip: Option<f64>,
    pub reverse: bool,
}

/// Writes a cell's steps, with each lane as a scalar input of a scratch graph.
struct Writer {
    scratch: Graph,
    dtype: DType,
    clip: Option<f64>,
    lanes: usize,
    states: Vec<Value>,
    /// Whether the step counts.
    live: Option<Value>,
    steps: Vec<CellStep>,
}

impl Writer {
    fn lane(&mut self) -> Value {
        self.lanes += 1;
        self.scratch.input(self.lanes - 1, Type::new(self.dtype, Vec::new()))
    }

    fn multiply<const N: usize>(&mut self, state: usize) -> [Value; N] {
        self.steps.push(CellStep::Multiply(state));
        [(); N].map(|()| self.lane())
    }

    fn activate(&mut self, activation: Activation, sum: Formula) -> Result<Formula> {
        self.scratch.compute(self.clip.map_or(sum.clone(), |clip| sum.at_least(-clip).at_most(clip))).map(activation)
    }

    fn update(&mut self, state: usize, formula: Formula) -> Result<()> {
        let formula = self.live.map_or(formula.clone(), |live| live.above(0.0).pick(formula, self.states[state]));
        let value = self.scratch.compute(formula)?;
        self.steps.push(CellStep::Update(state, self.scratch.as_expr(value)?));
        Ok(())
    }

    /// `x` holds the projected gates, and then the cell's own vectors.
    fn write(&mut self, cell: &Cell, x: &[Value]) -> Result<()> {
        let h = self.states[0];
        match *cell {
            Cell::Plain(activation) => {
                let [product] = self.multiply(0);
                let next = self.activate(activation, x[0] + product)?;
                self.update(0, next)
            }
            Cell::Gru { gate, candidate, late_reset } => {
                let (z, n) = if late_reset.is_some() {
                    let [z, r, n] = self.multiply(0);
                    (z, self.activate(gate, x[1] + r)? * (n + x[3]))
                } else {
                    let [z, r] = self.multiply(0);
                    let reset = self.activate(gate, x[1] + r)?;
                    self.update(1, reset * h)?;
                    (z, self.multiply::<1>(1)[0].into())
                };
                let (z, n) = (self.activate(gate, x[0] + z)?, self.activate(candidate, x[2] + n)?);
                self.update(0, (1.0 - z.clone()) * n + z * h)
            }
            Cell::Lstm { gate, candidate, output, coupled, memory_clip, .. } => {
                let (products, memory) = (self.multiply::<4>(0), self.states[1]);
                let sum = |at: usize| match x.get(4 + at) {
                    Some(&peephole) => x[at] + products[at] + peephole * memory,
                    None => x[at] + products[at],
                };
                let input = self.activate(gate, sum(0))?;
                let forget = if coupled { 1.0 - input.clone() } else { self.activate(gate, sum(2))? };
                let fresh = self.activate(candidate, sum(3))?;
                let next = forget * memory + input * fresh;
                self.update(1, memory_clip.map_or(next.clone(), |clip| next.at_least(-clip).at_most(clip)))?;
                let next = self.activate(gate, sum(1))? * output(memory);
                self.update(0, next)
            }
        }
    }
}

/// Runs a layer. Gives the outputs `[steps, batch, width]` and the last states.
pub fn run(graph: &mut Graph, layer: Layer) -> Result<(Value, Vec<Value>)> {
    let Layer { cell, projected, weights, states, lengths, clip, reverse } = layer;
    let ([steps, batch, _], [width, _]) = (sizes(graph, projected)?, sizes(graph, weights)?);
    let dtype = graph.dtype(projected);
    let (gates, own, state_count) = match cell {
        Cell::Plain(_) => (1, None, 1),
        Cell::Gru { late_reset, .. } => (3, late_reset.map(|bias| (bias, 1)), if late_reset.is_some() { 1 } else { 2 }),
        Cell::Lstm { peepholes, .. } => (4, peepholes.map(|peepholes| (peepholes, 3)), 2),
    };
    if steps.is(0) {
        return Ok((graph.full(dtype, &[steps, batch, width], 0.0)?, states));
    }

    let lanes = |count: usize| [steps.clone(), batch.clone(), count.into(), width.clone()];
    let mut given = vec![graph.reshape(projected, &lanes(gates))?];
    if let Some((vector, count)) = own {
        given.push(graph.reshape(vector, &lanes(count)[2..]).and_then(|rows| graph.broadcast(rows, &lanes(count)))?);
    }
    let mut live = None;
    if let Some(lengths) = lengths {
        let times = graph.iota(&steps).and_then(|times| graph.unsqueeze(times, 1))?;
        let counts = graph.compute(times.below(lengths.to(DType::I64)).to(dtype))?;
        let counts = graph.reshape(counts, &[steps.clone(), batch.clone(), Dim::ONE, Dim::ONE])?;
        given.push(graph.broadcast(counts, &lanes(1))?);
        live = Some(graph.squeeze(counts, &[3])?);
    }

    let mut writer =
        Writer { scratch: Graph::default(), dtype, clip, lanes: 0, states: Vec::new(), live: None, steps: Vec::new() };
    let x: Vec<Value> = (0..gates + own.map_or(0, |(_, count)| count)).map(|_| writer.lane()).collect();
    writer.live = live.map(|_| writer.lane());
    writer.states = (0..state_count).map(|_| writer.lane()).collect();
    writer.write(&cell, &x)?;

    let weights = split_axis(graph, weights, 1, gates)?;
    let weights = match cell {
        Cell::Gru { late_reset: None, .. } => {
            vec![graph.slice(weights, 1, 0, 2, 1)?, graph.slice(weights, 1, 2, 1, 1)?]
        }
        _ => vec![weights],
    };
    let ordered = |graph: &mut Graph, x: Value| if reverse { flip(graph, x, 0) } else { Ok(x) };
    let sequence = graph.concat(&given, 2).and_then(|sequence| ordered(graph, sequence))?;
    let first = stack(graph, &states, 1).and_then(|first| fit(graph, first, 1, state_count, 0.0))?;
    let history = graph.recurrent(writer.steps, sequence, first, &weights)?;

    let last = pick(graph, history, 0, steps - 1)?;
    let last = (0..states.len()).map(|state| pick(graph, last, 1, state)).collect::<Result<_>>()?;
    let outputs = pick(graph, history, 2, 0).and_then(|outputs| ordered(graph, outputs))?;
    Ok((live.map_or(Ok(outputs), |live| graph.compute(live.above(0.0).pick(outputs, 0.0)))?, last))
}
