//! Puts a node in the words of the C interface. This is the only place where those meet the IR's, which may change.

use std::ffi::{CStr, CString};

use corten_ir::{DType, Dim, Graph, Layout, Op, Reduction, Strided, Value, Window};

use crate::abi;

enum Attribute {
    Sizes(Vec<Dim>),
    Real(f64),
}

/// An operation, for any sizes of its plan.
pub(crate) struct Offer {
    pub kind: &'static CStr,
    attributes: Vec<(&'static CStr, Attribute)>,
    pub inputs: Vec<Operand>,
    pub result: Operand,
    is_fixed: bool,
}

pub(crate) struct Operand {
    /// The node whose elements it reads.
    pub root: Value,
    pub dtype: DType,
    dtype_name: CString,
    pub layout: Layout,
    /// For a constant: the elements of `root` that are copied out, densely, for `layout` to address.
    pub copied: Option<Layout>,
}

fn is_fixed<'a>(sizes: impl IntoIterator<Item = &'a Dim>) -> bool {
    sizes.into_iter().all(|size| size.as_fixed().is_some())
}

fn sizes_of(layout: &Layout) -> impl Iterator<Item = &Dim> {
    layout.shape.iter().chain(&layout.strides)
}

impl Operand {
    fn of(graph: &Graph, value: Value) -> Self {
        let ((root, mut layout), dtype) = (graph.viewed(value), graph.dtype(value));
        let mut distinct = layout.clone();
        (0..layout.rank()).filter(|&axis| layout.repeats(axis)).for_each(|axis| distinct.shape[axis] = Dim::ONE);
        let is_constant = graph[root].is_constant && is_fixed(sizes_of(&distinct).chain([&distinct.offset]));
        if is_constant {
            layout = Layout { shape: layout.shape, ..Layout::dense(&distinct.shape) };
        }
        let dtype_name = CString::new(dtype.name()).expect("a type's name is plain text");
        Self { root, dtype, dtype_name, layout, copied: is_constant.then_some(distinct) }
    }

    fn in_c(&self, layout: &Strided, data: *const u8) -> abi::Operand {
        abi::Operand {
            dtype: self.dtype_name.as_ptr(),
            rank: layout.shape.len(),
            shape: layout.shape.as_ptr(),
            strides: layout.strides.as_ptr(),
            data: data.cast_mut().cast(),
            is_constant: self.copied.is_some(),
        }
    }
}

fn sliding(window: &Window) -> Vec<(&'static CStr, Attribute)> {
    let Window { kernel, strides, dilations, before, after } = window;
    let counts = [(c"kernel", kernel), (c"strides", strides), (c"dilations", dilations)];
    let counts = counts.map(|(name, counts)| (name, corten_ir::dims(counts)));
    let all = counts.into_iter().chain([(c"before", before.clone()), (c"after", after.clone())]);
    all.map(|(name, sizes)| (name, Attribute::Sizes(sizes))).collect()
}

impl Offer {
    /// `None` if the interface has no words for the node.
    pub fn of(graph: &Graph, value: Value) -> Option<Self> {
        let (node, real) = (&graph[value], |name, value: f64| (name, Attribute::Real(value)));
        let (kind, attributes) = match &node.op {
            _ if node.inputs.iter().any(|&input| graph.is_empty(input)) => return None,
            Op::MatMul => (c"matmul", Vec::new()),
            Op::Conv { window, groups } => {
                (c"conv", sliding(window).into_iter().chain([real(c"groups", *groups as f64)]).collect())
            }
            Op::Pool { reduction: Reduction::Max, window } => (c"max_pool", sliding(window)),
            Op::Pool { reduction: Reduction::Sum, window } => (c"sum_pool", sliding(window)),
            Op::Norm { centered, epsilon } => {
                (if *centered { c"layer_norm" } else { c"rms_norm" }, vec![real(c"epsilon", epsilon.0)])
            }
            Op::Softmax => (c"softmax", Vec::new()),
            Op::Attention { scale, nan_is_zero } => {
                (c"attention", vec![real(c"scale", scale.0), real(c"nan_is_zero", f64::from(*nan_is_zero))])
            }
            _ => return None,
        };
        let inputs: Vec<Operand> = node.inputs.iter().map(|&input| Operand::of(graph, input)).collect();
        let result = Operand::of(graph, value);
        let is_fixed = inputs.iter().chain([&result]).all(|operand| is_fixed(sizes_of(&operand.layout)))
            && attributes.iter().all(|(_, values)| !matches!(values, Attribute::Sizes(sizes) if !is_fixed(sizes)));
        Some(Self { kind, attributes, inputs, result, is_fixed })
    }

    pub fn name(&self) -> String {
        self.kind.to_string_lossy().into_owned()
    }

    /// Calls `visit` with the operation as it is in the call that has these symbols.
    ///
    /// `starts` gives where each input's tensor starts, or null.
    pub fn in_c<R>(
        &self,
        symbols: &[i64],
        starts: impl Fn(usize) -> *const u8,
        result: *mut u8,
        visit: impl FnOnce(&abi::Operation) -> R,
    ) -> R {
        let layouts: Vec<Strided> = self.inputs.iter().map(|input| input.layout.evaluate(symbols)).collect();
        let input = |(number, (input, layout)): (usize, (&Operand, &Strided))| {
            let (start, skipped) = (starts(number), layout.offset * input.dtype.size() as isize);
            input.in_c(layout, if start.is_null() { start } else { start.wrapping_offset(skipped) })
        };
        let inputs: Vec<abi::Operand> = self.inputs.iter().zip(&layouts).enumerate().map(input).collect();
        let numbers = self.attributes.iter().map(|(name, attribute)| match attribute {
            Attribute::Sizes(sizes) => (name, sizes.iter().map(|size| size.evaluate(symbols) as f64).collect()),
            Attribute::Real(real) => (name, vec![*real]),
        });
        let numbers: Vec<(_, Vec<f64>)> = numbers.collect();
        let attributes: Vec<abi::Attribute> = (numbers.iter())
            .map(|(name, values)| abi::Attribute { name: name.as_ptr(), count: values.len(), values: values.as_ptr() })
            .collect();
        let dense = self.result.layout.evaluate(symbols);
        visit(&abi::Operation {
            kind: self.kind.as_ptr(),
            input_count: inputs.len(),
            inputs: inputs.as_ptr(),
            result: self.result.in_c(&dense, result),
            attribute_count: attributes.len(),
            attributes: attributes.as_ptr(),
            is_fixed: self.is_fixed,
        })
    }
}
