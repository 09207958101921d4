//! A list of TOSA's operators, each with one result.

use std::sync::Arc;

use corten_ir::{DType, Result, Scalar, Tensor, bail};

/// The operators that are written, under their numbers in a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Argmax = 1,
    AvgPool2d = 2,
    Conv2d = 3,
    Conv3d = 4,
    DepthwiseConv2d = 5,
    Matmul = 7,
    MaxPool2d = 8,
    Clamp = 11,
    Erf = 12,
    Sigmoid = 13,
    Tanh = 14,
    Add = 15,
    ArithmeticRightShift = 16,
    BitwiseAnd = 17,
    BitwiseOr = 18,
    BitwiseXor = 19,
    Intdiv = 20,
    LogicalAnd = 21,
    LogicalLeftShift = 22,
    LogicalOr = 24,
    LogicalXor = 25,
    Maximum = 26,
    Minimum = 27,
    Mul = 28,
    Pow = 29,
    Sub = 30,
    Table = 31,
    Abs = 32,
    BitwiseNot = 33,
    Ceil = 34,
    Clz = 35,
    Cos = 36,
    Exp = 37,
    Floor = 38,
    Log = 39,
    LogicalNot = 40,
    Reciprocal = 42,
    Rsqrt = 43,
    Sin = 44,
    Select = 45,
    Equal = 46,
    Greater = 47,
    GreaterEqual = 48,
    ReduceAll = 49,
    ReduceAny = 50,
    ReduceMax = 51,
    ReduceMin = 52,
    ReduceProduct = 53,
    ReduceSum = 54,
    Concat = 55,
    Pad = 56,
    Reshape = 57,
    Reverse = 58,
    Slice = 59,
    Tile = 60,
    Transpose = 61,
    Gather = 62,
    Cast = 65,
    Rescale = 66,
    Const = 67,
    Identity = 68,
    ConstShape = 75,
}

/// A field of an operator's attributes. An operator gives its own in the order of their numbers.
#[derive(Clone)]
pub enum Setting {
    Flag(bool),
    /// A number or an enumeration.
    Int(i32),
    Ints(Vec<i32>),
    Bytes(Vec<u8>),
}

/// The rule for NaN that the primitives follow.
pub const PROPAGATE: Setting = Setting::Int(1);

/// An instruction, and the tensor that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub usize);

pub enum Action {
    Input,
    Constant(Tensor),
    /// A list of sizes, which is not a tensor to TOSA.
    Shape(Vec<usize>),
    Run(Code, Vec<Setting>),
    /// Something that TOSA cannot express, and where it is. It is an error only if an output needs it.
    Lack(String, Option<Arc<str>>),
}

pub struct Instruction {
    pub action: Action,
    pub inputs: Vec<Id>,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

#[derive(Default)]
pub struct Program {
    pub instructions: Vec<Instruction>,
}

/// The type's number in a file.
pub fn type_code(dtype: DType) -> Result<i32> {
    Ok(match dtype {
        DType::Bool => 1,
        DType::I8 => 3,
        DType::I16 => 4,
        DType::I32 => 5,
        DType::F32 => 7,
        DType::F16 => 8,
        DType::BF16 => 9,
        _ => bail!(Unsupported, "tensors of {dtype}"),
    })
}

pub fn ints(sizes: impl IntoIterator<Item = usize>) -> Setting {
    Setting::Ints(sizes.into_iter().map(|size| size as i32).collect())
}

impl std::ops::Index<Id> for Program {
    type Output = Instruction;

    fn index(&self, id: Id) -> &Instruction {
        &self.instructions[id.0]
    }
}

impl Program {
    pub fn push(&mut self, action: Action, inputs: &[Id], dtype: DType, shape: &[usize]) -> Id {
        self.instructions.push(Instruction { action, inputs: inputs.to_vec(), dtype, shape: shape.to_vec() });
        Id(self.instructions.len() - 1)
    }

    /// Runs an operator whose result has the type of its first input.
    pub fn run(&mut self, code: Code, settings: &[Setting], inputs: &[Id], shape: &[usize]) -> Id {
        self.push(Action::Run(code, settings.to_vec()), inputs, self[inputs[0]].dtype, shape)
    }

    /// Runs an operator that keeps the shape of its first input.
    pub fn convert(&mut self, code: Code, settings: &[Setting], inputs: &[Id], dtype: DType) -> Id {
        self.push(Action::Run(code, settings.to_vec()), inputs, dtype, &self[inputs[0]].shape.clone())
    }

    pub fn constant(&mut self, tensor: Tensor) -> Id {
        self.push(Action::Constant(tensor.clone()), &[], tensor.dtype(), tensor.shape())
    }

    /// A constant vector.
    pub fn numbers<T: Into<Scalar> + Copy>(&mut self, dtype: DType, numbers: &[T]) -> Result<Id> {
        Tensor::from_fn(dtype, &[numbers.len()], |at| numbers[at].into()).map(|tensor| self.constant(tensor))
    }

    pub fn sizes(&mut self, sizes: &[usize]) -> Id {
        self.push(Action::Shape(sizes.to_vec()), &[], DType::I32, &[])
    }

    pub fn reshape(&mut self, mut x: Id, shape: &[usize]) -> Id {
        while let Action::Run(Code::Reshape, _) = self[x].action {
            x = self[x].inputs[0];
        }
        match &self[x].action {
            _ if self[x].shape == shape => x,
            Action::Constant(tensor) if let Ok(tensor) = tensor.reinterpret(tensor.dtype(), shape) => {
                self.constant(tensor)
            }
            _ => {
                let sizes = self.sizes(shape);
                self.run(Code::Reshape, &[], &[x, sizes], shape)
            }
        }
    }

    /// For each instruction, whether one of `roots` needs it.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = Id>) -> Vec<bool> {
        let mut needed = vec![false; self.instructions.len()];
        roots.into_iter().for_each(|root| needed[root.0] = true);
        for (position, instruction) in self.instructions.iter().enumerate().rev() {
            if needed[position] {
                instruction.inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        needed
    }
}
