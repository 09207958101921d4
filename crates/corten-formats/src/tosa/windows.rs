//! Convolutions, matrix products and pools.

use corten_ir::{Binary, DType, Dim, Op, PadMode, Reduction, Result, Tensor, Value, Window, bail, ensure};

use super::program::{Action, Code, Id, PROPAGATE, Setting, ints, type_code};
use super::{Exporter, held, offset};
use crate::layers::shapes::{split, split_axis};
use crate::layers::windows::patches;

/// Whether TOSA's pools take the window.
pub fn is_plain(window: &Window) -> bool {
    let pads = window.kernel.iter().zip(window.before.iter().zip(&window.after));
    let is_inside =
        pads.into_iter().all(|(&size, (before, after))| before.evaluate(&[]).max(after.evaluate(&[])) < size as i64);
    window.kernel.len() == 2 && window.dilations == [1, 1] && is_inside
}

impl Exporter {
    /// An operand of a product as TOSA takes it, and its zero point. Integers must be bytes less a number.
    fn factor(&mut self, value: Value) -> Result<(Value, i64)> {
        let node = self.graph[value].clone();
        if node.ty.dtype.is_float() {
            return Ok((value, 0));
        }
        if node.is_constant {
            let whole = self.graph.fold(value)?;
            let (least, most) =
                whole.scalars().fold((0, 0), |(least, most), x| (x.int().min(least), x.int().max(most)));
            ensure!(most - least < 256, Unsupported, "products of integers that are wider than eight bits");
            let zero_point = (-128 - least).max(0).min(127 - most);
            let bytes =
                Tensor::from_fn(DType::I8, whole.shape(), |at| ((whole.get(at).int() + zero_point) as i64).into())?;
            return Ok((self.graph.constant(bytes), zero_point as i64));
        }
        if let Op::View(layout) = node.op {
            let (bytes, zero_point) = self.factor(node.inputs[0])?;
            return Ok((self.graph.view(bytes, layout)?, zero_point));
        }
        let difference = self.binary_of(value, Binary::Sub);
        let (wide, zero_point) =
            difference.and_then(|[x, zero]| Some((x, self.graph.as_scalar(zero)?.int()))).unwrap_or((value, 0));
        match self.cast_of(wide).map(|bytes| (bytes, self.graph.dtype(bytes))) {
            Some((bytes, dtype)) if dtype.is_byte() && dtype.range().contains(&zero_point) => {
                Ok((bytes, zero_point as i64 - offset(dtype)))
            }
            _ => bail!(Unsupported, "products of integers that are not bytes with one fixed zero point"),
        }
    }

    /// A convolution, with any bias, or a matrix product.
    pub fn product(&mut self, value: Value, bias: Option<Tensor>) -> Result<Id> {
        let (node, shape) = (self.graph[value].clone(), self.shape(value));
        let Op::Conv { window, groups } = &node.op else { return self.matmul(value) };
        ensure!(window.kernel.len() <= 3, Unsupported, "convolutions over more than three axes");
        let ((image, image_zero), (weights, weights_zero)) =
            (self.factor(node.inputs[0])?, self.factor(node.inputs[1])?);
        let (dtype, last) = (held(node.ty.dtype), shape.len() - 1);
        let [depth, filters] = [last - 1, last].map(|axis| self.shape(weights)[axis]);
        let bias =
            Tensor::from_fn(dtype, &[filters], |at| bias.as_ref().map_or(0.into(), |own| own.get(at % own.len())))?;
        let bias = self.graph.constant(bias);
        if depth == 1 && *groups > 1 && last < 4 {
            let weights = self
                .graph
                .squeeze(weights, &[last - 1])
                .and_then(|all| split_axis(&mut self.graph, all, last - 1, *groups))?;
            return self.convolve(
                Code::DepthwiseConv2d,
                [image, weights, bias],
                [image_zero, weights_zero],
                window,
                &shape,
            );
        }
        let weights = self.graph.move_axis(weights, last, 0)?;
        let mut pieces = |x, axis, size: usize| split(&mut self.graph, x, axis, &vec![Dim::from(size); *groups]);
        let (images, each) = (pieces(image, last, depth)?, filters / groups);
        let (weights, biases) = (pieces(weights, 0, each)?, pieces(bias, 0, each)?);
        let (code, piece) = (if last == 4 { Code::Conv3d } else { Code::Conv2d }, [&shape[..last], &[each]].concat());
        let group = |at: usize| {
            self.convolve(code, [images[at], weights[at], biases[at]], [image_zero, weights_zero], window, &piece)
        };
        match &(0..*groups).map(group).collect::<Result<Vec<_>>>()?[..] {
            [only] => Ok(*only),
            all => Ok(self.program.run(Code::Concat, &[Setting::Int(last as i32)], all, &shape)),
        }
    }

    /// A line is convolved as an image of one row.
    fn convolve(
        &mut self,
        code: Code,
        [image, mut weights, bias]: [Value; 3],
        zeros: [i64; 2],
        window: &Window,
        shape: &[usize],
    ) -> Result<Id> {
        let (mut image, mut padding) = self.fitted(image, window, shape)?;
        let (mut strides, mut dilations, mut result) =
            (window.strides.clone(), window.dilations.clone(), shape.to_vec());
        if window.kernel.len() == 1 {
            (image, weights) =
                (self.graph.unsqueeze(image, 1)?, self.graph.unsqueeze(weights, usize::from(code == Code::Conv2d))?);
            (padding, strides, dilations) =
                ([vec![0, 0], padding].concat(), vec![1, strides[0]], vec![1, dilations[0]]);
            result.insert(1, 1);
        }
        let (dtype, mut inputs) = (self.graph.dtype(bias), vec![self.id(image)?, self.id(weights)?, self.id(bias)?]);
        for zero_point in zeros {
            inputs.push(self.program.numbers(self.program[inputs[0]].dtype, &[zero_point])?);
        }
        let settings =
            vec![ints(padding), ints(strides), ints(dilations), Setting::Flag(false), Setting::Int(type_code(dtype)?)];
        let sums = self.program.push(Action::Run(code, settings), &inputs, dtype, &result);
        Ok(self.program.reshape(sums, shape))
    }

    /// TOSA's last window must end where the padding does. Returns the image and its padding, cut to that.
    fn fitted(&mut self, mut image: Value, window: &Window, result: &[usize]) -> Result<(Value, Vec<usize>)> {
        let mut padding = Vec::new();
        for (axis, before) in window.before.iter().map(|before| before.evaluate(&[]) as usize).enumerate() {
            let (size, reach) =
                (self.shape(image)[axis + 1], (result[axis + 1] - 1) * window.strides[axis] + window.span(axis));
            ensure!(reach > before, Unsupported, "windows that see only padding");
            image = self.graph.slice(image, axis + 1, 0, size.min(reach - before), 1)?;
            padding.extend([before, (reach - before).saturating_sub(size)]);
        }
        Ok((image, padding))
    }

    fn matmul(&mut self, value: Value) -> Result<Id> {
        let (node, shape) = (self.graph[value].clone(), self.shape(value));
        let (rank, total) = (shape.len(), shape.iter().product::<usize>());
        let (columns, depth) = (shape[rank - 1], self.shape(node.inputs[0])[rank - 1]);
        // All of a batch's rows can meet the same weights at once.
        let compact = self.compact(node.inputs[1], rank)?;
        let is_shared = self.shape(compact) == [vec![1; rank - 2], vec![depth, columns]].concat();
        let (b, rows) = if is_shared { (compact, total / columns) } else { (node.inputs[1], shape[rank - 2]) };
        let ((a, a_zero), (b, b_zero), batch) = (self.factor(node.inputs[0])?, self.factor(b)?, total / columns / rows);
        let mut inputs = vec![self.shaped(a, &[batch, rows, depth])?, self.shaped(b, &[batch, depth, columns])?];
        for zero_point in [a_zero, b_zero] {
            inputs.push(self.program.numbers(self.program[inputs[0]].dtype, &[zero_point])?);
        }
        let sums = self.program.push(
            Action::Run(Code::Matmul, Vec::new()),
            &inputs,
            held(node.ty.dtype),
            &[batch, rows, columns],
        );
        Ok(self.program.reshape(sums, &shape))
    }

    pub fn pool(&mut self, value: Value, reduction: Reduction, window: &Window) -> Result<Id> {
        let (image, dtype, shape) = (self.graph[value].inputs[0], self.graph.dtype(value), self.shape(value));
        if is_plain(window) && reduction == Reduction::Max && (dtype.is_float() || dtype.is_byte()) {
            let (image, padding) = self.fitted(image, window, &shape)?;
            let settings = [ints(window.kernel.clone()), ints(window.strides.clone()), ints(padding), PROPAGATE];
            return self.id(image).map(|image| self.program.run(Code::MaxPool2d, &settings, &[image], &shape));
        }
        if window.kernel.len() == 2 && reduction == Reduction::Sum && dtype.is_float() {
            let channels = self.graph.shape(image)[3].clone();
            let ones =
                self.graph.full(dtype, &[window.kernel[0].into(), window.kernel[1].into(), Dim::ONE, channels], 1.0)?;
            return self.graph.conv(image, ones, window.clone(), shape[3]).and_then(|sums| self.id(sums));
        }
        let all = patches(&mut self.graph, image, window, PadMode::Constant(reduction.identity(dtype)))?;
        let folded = self.graph.reduce(reduction, all, &Vec::from_iter(shape.len() - 1..self.graph.rank(all) - 1))?;
        self.shaped(folded, &shape)
    }

    /// The rounded means of the bytes that `sums` adds up, plus `zero_point`.
    pub fn average_bytes(&mut self, sums: Value, bytes: Value, window: &Window, zero_point: i64) -> Result<Id> {
        let (shape, own_zero) = (self.shape(sums), -offset(self.graph.dtype(bytes)));
        let (image, padding) = self.fitted(bytes, window, &shape)?;
        let zeros = [self.program.numbers(DType::I8, &[own_zero])?, self.program.numbers(DType::I8, &[zero_point])?];
        let sum_type = Setting::Int(type_code(DType::I32)?);
        let settings = [ints(window.kernel.clone()), ints(window.strides.clone()), ints(padding), sum_type];
        self.id(image).map(|image| self.program.run(Code::AvgPool2d, &settings, &[image, zeros[0], zeros[1]], &shape))
    }
}
