//! A model's operators, the same whichever of the two files they came from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::Arc;

use corten_ir::{DType, Error, Extent, Port, Result, Scalar, bail, error, limits};

use super::ops::{self, Operator};

/// Stands for a variable. All blocks share one numbering, and a `.pdmodel` may set a variable many times.
pub type Slot = usize;

#[derive(Default)]
pub struct Block {
    pub arguments: Vec<Slot>,
    pub nodes: Vec<Node>,
    pub yields: Vec<Slot>,
}

pub struct Node {
    pub operator: &'static Operator,
    /// The operator and its first result, for people.
    pub origin: Arc<str>,
    /// Under the names of the operator's signature. A name that repeats holds a list.
    pub operands: Vec<(&'static str, Slot)>,
    pub attributes: HashMap<String, Attribute>,
    pub results: Vec<Slot>,
    pub blocks: Vec<Block>,
}

/// A single number is a list of one.
pub enum Attribute {
    Numbers(Vec<Scalar>),
    Text(String),
}

/// What both readers collect on their way through the blocks.
#[derive(Default)]
pub struct Program {
    pub main: Block,
    slots: HashMap<String, Slot>,
    pub inputs: Vec<(Slot, Port)>,
    pub outputs: Vec<(Slot, Port)>,
    /// In the order of their names, which is that of the weights' file.
    pub parameters: BTreeMap<String, Slot>,
    pub metadata: Vec<(String, String)>,
    pub operators: BTreeMap<String, usize>,
    operator_count: usize,
    pub lacking: BTreeSet<String>,
}

impl Program {
    pub fn slot(&mut self, variable: impl ToString) -> Slot {
        let next = self.slots.len();
        *self.slots.entry(variable.to_string()).or_insert(next)
    }

    /// The name of each slot. PIR's variables have only numbers.
    pub fn names(&self) -> Vec<String> {
        let mut names = vec![String::new(); self.slots.len()];
        for (name, &slot) in &self.slots {
            names[slot] = if name.parse::<i64>().is_ok() { format!("%{name}") } else { name.clone() };
        }
        names
    }

    /// Counts a use of the operator, and notes it if Corten lacks it.
    pub fn operator(&mut self, name: &str) -> Result<Option<&'static Operator>> {
        self.operator_count += 1;
        limits::OPERATORS.check(self.operator_count)?;
        *self.operators.entry(name.to_owned()).or_default() += 1;
        let operator = ops::find(name);
        self.lacking.extend(operator.is_none().then(|| format!("operator {name}")));
        Ok(operator)
    }
}

pub fn damaged(cause: impl Display) -> Error {
    error!(Model, "the Paddle file is cut short or damaged: {cause}")
}

/// The number that `text` spells, with all of an integer's digits.
pub fn number(text: &str) -> Option<Scalar> {
    text.parse::<i64>().map(Scalar::from).or_else(|_| text.parse::<f64>().map(Scalar::from)).ok()
}

pub fn port(name: &str, dtype: DType, sizes: impl ExactSizeIterator<Item = i64>) -> Result<Port> {
    limits::RANK.check(sizes.len())?;
    let extent = |size| usize::try_from(size).map_or(Extent::Unknown, Extent::Fixed);
    Ok(Port::new(name, dtype, Some(sizes.map(extent).collect())))
}

/// The type with this number in a `.pdmodel` or among the weights.
pub fn dtype(code: i64) -> Result<DType> {
    Ok(match code {
        0 => DType::Bool,
        1 => DType::I16,
        2 => DType::I32,
        3 => DType::I64,
        4 => DType::F16,
        5 => DType::F32,
        6 => DType::F64,
        20 => DType::U8,
        21 => DType::I8,
        22 => DType::BF16,
        _ => bail!(Unsupported, "element type {code}"),
    })
}
