//! Spells one element of a value, given its row-major index.

use std::collections::{BTreeSet, HashMap};

use corten_ir::{
    Binary, DType, Expr, Graph, Op, PadMode, Reduction, Result, Scalar, Strided, Term, Value, Window, bail, ensure,
    evaluate_shape,
};

use crate::scalar::{binary, cast, literal, rust_type, unary};
use crate::tables::Tables;

/// Statements, and the elements that they have computed.
#[derive(Default)]
pub(crate) struct Block {
    pub lines: Vec<String>,
    known: HashMap<(Value, String), String>,
}

/// Writes one step.
pub(crate) struct Writer<'a> {
    pub graph: &'a mut Graph,
    pub stored: &'a [bool],
    pub tables: &'a mut Tables,
    pub is_precise: bool,
    /// The stored values that the step reads. Each is called `t` and its number.
    pub reads: BTreeSet<Value>,
    pub names: usize,
}

impl Writer<'_> {
    fn shape(&self, value: Value) -> Vec<usize> {
        evaluate_shape(self.graph.shape(value), &[])
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    /// `expression` under a name, unless it is one.
    fn bind(&mut self, block: &mut Block, expression: String) -> String {
        if expression.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            return expression;
        }
        let name = self.name();
        block.lines.extend(format!("let {name} = {expression};").lines().map(str::to_owned));
        name
    }

    /// The name of the element of `value` at `index`, which is a name or a number.
    fn element(&mut self, block: &mut Block, value: Value, index: &str) -> Result<String> {
        let key = (value, index.to_owned());
        if let Some(name) = block.known.get(&key) {
            return Ok(name.clone());
        }
        let expression = if self.stored.get(value.index()) == Some(&true) && !self.graph[value].is_constant {
            self.reads.insert(value);
            format!("t{}[{index}]", value.index())
        } else {
            self.compute(block, value, index)?
        };
        let name = self.bind(block, expression);
        block.known.insert(key, name.clone());
        Ok(name)
    }

    /// As [`Self::element`], for an index that is any expression.
    fn at(&mut self, block: &mut Block, value: Value, index: String) -> Result<String> {
        let index = self.bind(block, index);
        self.element(block, value, &index)
    }

    /// The same as a block in braces, which ends in `finish` of the element.
    fn apart(&mut self, value: Value, index: String, finish: impl FnOnce(&str) -> Result<String>) -> Result<String> {
        let mut block = Block::default();
        let result = finish(&self.at(&mut block, value, index)?)?;
        let lines: String = block.lines.iter().map(|line| format!("    {line}\n")).collect();
        Ok(format!("{{\n{lines}    {result}\n}}"))
    }

    /// A closure that gives the elements of `value`, taking `at` to this `index`.
    fn reader(&mut self, value: Value, index: impl FnOnce(&str) -> String) -> Result<String> {
        let at = self.name();
        Ok(format!("#[inline(always)] |{at}: usize| {}", self.apart(value, index(&at), |x| Ok(x.to_owned()))?))
    }

    /// The start and the closure of a fold, whose `parameters` follow the total.
    fn folder(&mut self, op: Binary, start: Scalar, x: Value, parameters: &str, index: String) -> Result<String> {
        let dtype = self.graph.dtype(x);
        let body = self.apart(x, index, |element| binary(op, "total", element, dtype))?;
        Ok(format!("{}, #[inline(always)] |total, {parameters}| {body}", literal(start, dtype)?))
    }

    /// An expression for the element of `value` at `i`, from its inputs. Of a norm or softmax, it is the input's.
    pub fn compute(&mut self, block: &mut Block, value: Value, i: &str) -> Result<String> {
        let (node, shape) = (self.graph[value].clone(), self.shape(value));
        let (dtype, last) = (node.ty.dtype, shape.len().saturating_sub(1));
        let inner = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        match (&node.op, &node.inputs[..]) {
            (Op::View(layout), &[x]) if !node.is_constant || layout.is_broadcast() => {
                self.at(block, x, position(&layout.coalesce().evaluate(&[]), i))
            }
            _ if node.is_constant => self.tables.element(&self.graph.fold(value)?, i),
            (Op::Map(expr), inputs) => self.map(block, expr, inputs, i),
            (Op::Softmax | Op::Norm { .. }, &[x]) => self.element(block, x, i),
            (Op::Reinterpret, &[x]) => {
                Ok(format!("{}::from_le_bytes({}.to_le_bytes())", rust_type(dtype)?, self.element(block, x, i)?))
            }
            (&Op::Concat { axis }, parts) => {
                let width = shape[axis] * inner(axis);
                let (row, column) =
                    (self.bind(block, format!("{i} / {width}")), self.bind(block, format!("{i} % {width}")));
                let (mut start, mut branches) = (0, Vec::new());
                for &part in parts {
                    let own = self.shape(part)[axis] * inner(axis);
                    let body = self.apart(part, format!("{row} * {own} + {column} - {start}"), |x| Ok(x.to_owned()))?;
                    start += own;
                    branches.push(if start < width { format!("if {column} < {start} {body}") } else { body });
                }
                Ok(branches.join(" else "))
            }
            (Op::Pad { before, mode: PadMode::Constant(fill) }, &[x]) => {
                let (source, mut inside, mut index) = (Strided::dense(&self.shape(x)), Vec::new(), Vec::new());
                for (axis, before) in evaluate_shape(before, &[]).into_iter().enumerate() {
                    let at =
                        self.bind(block, format!("({i} / {} % {}).wrapping_sub({before})", inner(axis), shape[axis]));
                    inside.push(format!("{at} < {}", source.shape[axis]));
                    index.push(format!("{at} * {}", source.strides[axis]));
                }
                let body = self.apart(x, index.join(" + "), |x| Ok(x.to_owned()))?;
                Ok(format!("if {} {body} else {{ {} }}", inside.join(" && "), literal(*fill, dtype)?))
            }
            (&Op::Gather { axis }, &[data, indices]) => {
                let (source, count) = (self.shape(data), self.shape(indices).iter().product::<usize>());
                let (size, width) = (source[axis], source[axis + 1..].iter().product::<usize>());
                let index = self.at(block, indices, format!("{i} / {width} % {count}"))?;
                let row = format!("{i} / {} * {size} + resolve({index}, {size})?", width * count);
                self.at(block, data, format!("({row}) * {width} + {i} % {width}"))
            }
            (Op::Reduce { reduction, axes }, &[x]) => {
                let (source, at) = (Strided::dense(&self.shape(x)), self.name());
                let (sizes, strides) = axes.iter().map(|&axis| (source.shape[axis], source.strides[axis])).unzip();
                let folded = Strided { shape: sizes, strides, offset: 0 };
                let start = self.bind(block, position(&Strided { shape, ..source }, i));
                let is_mean = *reduction == Reduction::Mean;
                ensure!(!is_mean || dtype.size() >= 4, Unsupported, "the mean of {dtype}");
                let index = format!("{start} + {}", position(&folded, &at));
                let folder = self.folder(reduction.combine(), reduction.identity(dtype), x, &at, index)?;
                let (count, total) = (folded.count(), format!("fold({}, {folder})", folded.count()));
                if is_mean {
                    binary(Binary::Div, &total, &literal((count as i64).into(), dtype)?, dtype)
                } else {
                    Ok(total)
                }
            }
            (&Op::Accumulate { combine, axis }, &[x]) => {
                let reduction = [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max];
                let start = reduction.iter().find(|own| own.combine() == combine).map(|own| own.identity(dtype));
                let Some(start) = start else { bail!(Unsupported, "running totals by {combine:?}") };
                let (step, at) = (inner(axis), self.name());
                let folder = self.folder(combine, start, x, &at, format!("{i} - {at} * {step}"))?;
                Ok(format!("fold({i} / {step} % {} + 1, {folder})", shape[axis]))
            }
            (Op::Rank { largest }, &[x]) => {
                let (len, count) = (self.shape(x)[last], shape[last]);
                let row = self.reader(x, |at| format!("{i} / {count} * {len} + {at}"))?;
                Ok(format!("rank({len}, {i} % {count}, {largest}, {row})"))
            }
            (Op::MatMul, &[a, b]) => {
                let (m, k, n) = (shape[last - 1], self.shape(a)[last], shape[last]);
                // Each sum then reads its weights in order.
                let columns = self.graph.move_axis(b, last, last - 1)?;
                let row = self.bind(block, format!("{i} / {n} * {k}"));
                let column = self.bind(block, format!("({i} / {} * {n} + {i} % {n}) * {k}", m * n));
                let a = self.reader(a, |at| format!("{row} + {at}"))?;
                let b = self.reader(columns, |at| format!("{column} + {at}"))?;
                Ok(format!("dot({k}, {}, {a}, {b})", literal(Scalar::Int(0), dtype)?))
            }
            (Op::Conv { window, groups }, &[image, weights]) => {
                let (window, channels) = (self.window(window, image, &shape)?, self.shape(image)[last]);
                let filters = self.graph.move_axis(weights, last, 0)?;
                let (image, filters) = (self.reader(image, str::to_owned)?, self.reader(filters, str::to_owned)?);
                Ok(format!("{window}\n.convolve([{channels}, {}, {groups}], {i}, {image}, {filters})", shape[last]))
            }
            (Op::Pool { reduction, window }, &[image]) => {
                let (window, channels, pixel) = (self.window(window, image, &shape)?, shape[last], self.name());
                let (parameters, index) = (format!("_, {pixel}"), format!("{pixel} * {channels} + {i} % {channels}"));
                let folder = self.folder(reduction.combine(), reduction.identity(dtype), image, &parameters, index)?;
                Ok(format!("{window}\n.fold({i} / {channels}, {folder})"))
            }
            (op, _) => bail!(Unsupported, "{} on {dtype}", op.name()),
        }
    }

    fn map(&mut self, block: &mut Block, expr: &Expr, inputs: &[Value], i: &str) -> Result<String> {
        let mut names: Vec<String> = Vec::new();
        for &(term, dtype) in expr.terms() {
            let expression = match term {
                Term::Input(number) => self.element(block, inputs[number], i)?,
                Term::Constant(number) => literal(number, dtype)?,
                Term::Cast(x) => cast(&names[x], expr.dtype(x), dtype)?,
                Term::Unary(op, x) => unary(op, &names[x], dtype, self.is_precise)?,
                Term::Binary(op, a, b) => binary(op, &names[a], &names[b], expr.dtype(a))?,
                Term::Select(condition, a, b) => {
                    let condition = cast(&names[condition], expr.dtype(condition), DType::Bool)?;
                    format!("if {condition} == 1 {{ {} }} else {{ {} }}", names[a], names[b])
                }
            };
            names.push(if let Term::Constant(_) = term { expression } else { self.bind(block, expression) });
        }
        Ok(names.swap_remove(expr.result()))
    }

    /// A line is an image of height one.
    fn window(&self, window: &Window, image: Value, result: &[usize]) -> Result<String> {
        let rank = window.kernel.len();
        ensure!(rank <= 2, Unsupported, "windows of {rank} axes");
        let pair = |sizes: &[usize], filler: usize| [if rank == 1 { filler } else { sizes[0] }, sizes[rank - 1]];
        let [image, result, kernel, strides, dilations] =
            [&self.shape(image)[1..], &result[1..], &window.kernel, &window.strides, &window.dilations]
                .map(|sizes| pair(sizes, 1));
        let before = pair(&evaluate_shape(&window.before, &[]), 0);
        let sizes = format!("image: {image:?}, result: {result:?}, kernel: {kernel:?}");
        Ok(format!("Window {{ {sizes}, strides: {strides:?}, dilations: {dilations:?}, before: {before:?} }}"))
    }
}

/// Where a view's element `i` lies. Every partial sum is the position of some element, so none is negative.
fn position(layout: &Strided, i: &str) -> String {
    let (mut terms, mut inner) = (Vec::from_iter((layout.offset != 0).then(|| layout.offset.to_string())), 1);
    for (&size, &stride) in layout.shape.iter().zip(&layout.strides).rev().filter(|&(&size, _)| size > 1) {
        let part = |sign: &str, number: usize, neutral: bool| {
            if neutral { String::new() } else { format!(" {sign} {number}") }
        };
        let [divided, wrapped] = [part("/", inner, inner == 1), part("%", size, inner * size == layout.count())];
        let scaled = part("*", stride.unsigned_abs(), stride.abs() == 1);
        let sign = if stride < 0 {
            "- "
        } else if terms.is_empty() {
            ""
        } else {
            "+ "
        };
        terms.extend((stride != 0).then(|| format!("{sign}{i}{divided}{wrapped}{scaled}")));
        inner *= size;
    }
    match terms.join(" ") {
        fixed if fixed.bytes().all(|letter| letter.is_ascii_digit()) => format!("{}_usize", layout.offset),
        varying => varying,
    }
}
