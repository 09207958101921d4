//! A model's constants, each in the narrowest type that holds it.

use std::collections::HashMap;
use std::fmt;

use corten_ir::{DType, Result, Scalar, Tensor};

use crate::scalar::{literal, rust_type};

const BYTES_PER_LINE: usize = 28;

#[derive(Default)]
pub(crate) struct Tables {
    numbers: HashMap<Vec<u8>, usize>,
}

impl Tables {
    /// An expression for the element of `tensor` at `index`.
    pub fn element(&mut self, tensor: &Tensor, index: &str) -> Result<String> {
        let (dtype, mut elements) = (tensor.dtype(), tensor.scalars());
        let first = elements.next().unwrap_or(Scalar::Int(0));
        if elements.all(|element| element == first) {
            return literal(first, dtype);
        }
        let (narrow, base) = narrowest(tensor);
        let less_base = |at: usize| if base == 0 { tensor.get(at) } else { Scalar::Int(tensor.get(at).int() - base) };
        let (bytes, next) = (Tensor::from_fn(narrow, tensor.shape(), less_base)?.bytes().to_vec(), self.numbers.len());
        let (number, wide) = (self.numbers.entry(bytes).or_insert(next), rust_type(dtype)?);
        let stored = format!("{}::from_le_bytes(constant(TABLE_{number}, {index}))", rust_type(narrow)?);
        Ok(match base {
            _ if narrow == dtype => stored,
            0 => format!("({stored} as {wide})"),
            _ => format!("({stored} as {wide}).plus({})", literal(Scalar::Int(base), dtype)?),
        })
    }
}

/// A type, and what to add to each element, as weights that have lost their zero point need.
fn narrowest(tensor: &Tensor) -> (DType, i128) {
    let (dtype, numbers) = (tensor.dtype(), tensor.scalars().map(Scalar::int));
    let (least, most) = (numbers.clone().min().unwrap_or(0), numbers.max().unwrap_or(0));
    let choices = [(DType::I8, 0), (DType::U8, least), (DType::I16, 0), (DType::U16, least), (DType::I32, 0)];
    let holds = |&(narrow, base): &(DType, i128)| {
        narrow.size() < dtype.size() && [least, most].iter().all(|end| narrow.range().contains(&(end - base)))
    };
    choices.into_iter().filter(|_| !dtype.is_float()).find(holds).unwrap_or((dtype, 0))
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut tables = Vec::from_iter(&self.numbers);
        tables.sort_by_key(|&(_, number)| number);
        for (bytes, number) in tables {
            write!(f, "\nstatic TABLE_{number}: &[u8; {}] = b\"", bytes.len())?;
            for line in bytes.chunks(BYTES_PER_LINE) {
                f.write_str("\\\n    ")?;
                line.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))?;
            }
            f.write_str("\";\n")?;
        }
        Ok(())
    }
}
