//! What a kernel reads: tensors in memory, and whatever is computed on the way from them.

use corten_ir::{Binary, DType, Dim, Expr, Guards, Layout, PadMode, Term, Window, dims};

use super::position::{Digit, all_inside, flatten, regroup, through};
use super::scalar;
use crate::lang::{
    Array, Operand, Parameter, Space, Val, Var, computed_as, counts_to, first_check, index, once_when, repeat, when,
    word,
};

/// A dense tensor in memory: one of a step's operands.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Stored {
    pub operand: usize,
    pub dtype: DType,
    pub space: Space,
}

impl Stored {
    pub fn array(self) -> Array {
        Array::global(Parameter::Operand(self.operand), self.space, self.dtype)
    }
}

/// A tensor, as a recipe for any one of its elements.
#[derive(Clone, Debug, Hash)]
pub enum Source {
    Stored(Stored),
    /// In an epilogue, the element that the kernel has just computed.
    Computed,
    Iota,
    Sizes(Vec<Dim>, DType),
    /// One float that each call gives as its 32-bit words, the low one first.
    Number(Vec<Dim>),
    /// A view of a tensor that has `count` elements.
    View {
        of: Box<Source>,
        layout: Layout,
        count: Dim,
    },
    Map(Expr, Vec<Source>),
    Pad {
        of: Box<Source>,
        inner: Vec<Dim>,
        outer: Vec<Dim>,
        before: Vec<Dim>,
        mode: PadMode,
    },
    /// `rows` rows, of which each part supplies so many elements.
    Concat {
        rows: Dim,
        parts: Vec<(Dim, Source)>,
    },
    /// Picks `count` positions of the middle axis of `shape`.
    Gather {
        of: Box<Source>,
        shape: [Dim; 3],
        indices: Box<Source>,
        count: Dim,
        check: usize,
    },
    /// Mixes `width` positions of the middle axis of `shape` into each of `count`. `taps` holds positions and weights.
    Resample {
        of: Box<Source>,
        shape: [Dim; 3],
        taps: Stored,
        width: usize,
        count: Dim,
    },
    /// What a convolution multiplies: `[groups, output pixels, taps × channels]`. Both shapes have the image's rank.
    Patches {
        of: Box<Source>,
        image: Vec<Dim>,
        output: Vec<Dim>,
        window: Window,
        groups: usize,
    },
}

impl Source {
    pub fn view(self, layout: &Layout, count: Dim) -> Self {
        let is_whole = layout.is_contiguous() && layout.offset.is(0) && layout.shape.iter().product::<Dim>() == count;
        if is_whole { self } else { Self::View { of: Box::new(self), layout: layout.clone(), count } }
    }

    /// The tensor in memory and the layout through which it is read, if nothing is computed on the way.
    pub fn as_strided(&self, shape: &[Dim]) -> Option<(Stored, Layout)> {
        match self {
            Self::Stored(stored) => Some((*stored, Layout::dense(shape))),
            Self::View { of, layout, .. } if let Self::Stored(stored) = **of => {
                if layout.shape == shape {
                    return Some((stored, layout.clone()));
                }
                // Its own guards: a question that the plan has not asked must not be relied on.
                let guards = Guards::default();
                layout.reshape(shape, &guards).filter(|_| guards.to_vec().is_empty()).map(|layout| (stored, layout))
            }
            _ => None,
        }
    }

    /// How many bytes are loaded for each element, leaving out what is broadcast.
    pub fn bytes_read(&self) -> usize {
        match self {
            Self::Stored(stored) => stored.dtype.size(),
            Self::View { layout, .. } if layout.is_broadcast() => 0,
            Self::Map(_, inputs) => inputs.iter().map(Self::bytes_read).sum(),
            Self::Concat { parts, .. } => parts[0].1.bytes_read(),
            Self::View { of, .. }
            | Self::Pad { of, .. }
            | Self::Gather { of, .. }
            | Self::Resample { of, .. }
            | Self::Patches { of, .. } => of.bytes_read(),
            Self::Computed | Self::Iota | Self::Sizes(..) | Self::Number(_) => 0,
        }
    }

    /// The element at a position. Outside the tensor it is any value.
    pub fn read(&self, at: &[Digit]) -> Val {
        self.evaluate(at, Val::TRUE, None)
    }

    /// The element at a position; zero outside the tensor, and unless `guard` holds.
    pub fn read_or_zero(&self, at: &[Digit], guard: Val) -> Val {
        let inside = all_inside(at) & guard;
        if self.loads_only() {
            let unchecked: Vec<Digit> = at.iter().map(|digit| Digit::new(digit.value, &digit.size)).collect();
            return self.evaluate(&unchecked, inside, None);
        }
        let value = self.evaluate(at, guard, None);
        inside.select(value, Val::zero(value.dtype))
    }

    /// An epilogue's element at a position where the kernel `computed` this.
    pub fn finish(&self, at: &[Digit], computed: Val) -> Val {
        self.evaluate(at, Val::TRUE, Some(computed))
    }

    /// Whether a false guard gives zero.
    fn loads_only(&self) -> bool {
        match self {
            Self::Stored(_) | Self::Patches { .. } => true,
            Self::View { of, .. } => of.loads_only(),
            Self::Map(expr, inputs) => {
                let is_product = |(term, _): &_| matches!(term, Term::Input(_) | Term::Binary(Binary::Mul, ..));
                expr.terms().iter().all(is_product) && inputs.iter().all(Self::loads_only)
            }
            _ => false,
        }
    }

    fn evaluate(&self, at: &[Digit], guard: Val, computed: Option<Val>) -> Val {
        match self {
            Self::Stored(stored) => {
                let position = flatten(at);
                stored.array().load(position.value, position.inside & guard)
            }
            Self::Computed => computed.expect("only an epilogue refers to the kernel's result"),
            Self::Iota => flatten(at).value.cast(DType::I64),
            Self::Sizes(sizes, dtype) => {
                let (position, dtype) = (flatten(at).value, computed_as(*dtype));
                let sizes = sizes.iter().map(|size| match size.as_fixed() {
                    None if dtype.size() == 8 => joined(size, &(size / (1i64 << 32))).cast(DType::I64).cast(dtype),
                    _ => size.typed(dtype),
                });
                sizes
                    .enumerate()
                    .fold(Val::zero(dtype), |rest, (number, size)| position.equals(number).select(size, rest))
            }
            Self::Number(words) => match &words[..] {
                [low, high] => joined(low, high).bitcast(DType::F64),
                words => word(&words[0]).bitcast(DType::F32),
            },
            Self::View { of, layout, count } => of.evaluate(&through(at, &layout.coalesce(), count), guard, computed),
            Self::Map(expr, inputs) => scalar::evaluate(expr, |number| inputs[number].evaluate(at, guard, computed)),
            Self::Pad { of, inner, outer, before, mode } => {
                let axes = regroup(at, outer).into_iter().zip(inner.iter().zip(before));
                let inner: Vec<Digit> = axes.map(|(digit, (size, before))| unpad(digit, size, before, *mode)).collect();
                let value = of.evaluate(&inner, guard, None);
                let PadMode::Constant(fill) = mode else { return value };
                all_inside(&inner).select(value, Val::constant(value.dtype, *fill))
            }
            Self::Concat { rows, parts } => {
                let at = regroup(at, &[rows.clone(), parts.iter().map(|(width, _)| width).sum()]);
                let (mut column, mut found) = (at[1].value, None);
                for (width, part) in parts {
                    let own = Digit::checked(column, width);
                    let value = part.evaluate(&[at[0].clone(), own.clone()], guard, None);
                    found = Some(found.map_or(value, |earlier| own.inside.select(value, earlier)));
                    column = column - width;
                }
                found.expect("a concatenation has parts")
            }
            Self::Gather { of, shape: [outer, size, inner], indices, count, check } => {
                let mut at = regroup(at, &[outer.clone(), count.clone(), inner.clone()]);
                at[1] = resolve(indices.evaluate(&at[1..2], guard, None), size, at[1].inside & guard, *check);
                of.evaluate(&at, guard & at[1].inside, None)
            }
            Self::Resample { of, shape: [outer, size, inner], taps, width, count } => {
                let at = regroup(at, &[outer.clone(), count.clone(), inner.clone()]);
                counts_to(&(count * *width * 2));
                let tap = |number: Val| {
                    let entry = (at[1].value * *width + number) * 2;
                    let [source, weight] = [entry, entry + 1].map(|word| taps.array().load(word, at[1].inside & guard));
                    let value = of.evaluate(&[at[0].clone(), Digit::new(source, size), at[2].clone()], guard, None);
                    if *width == 1 { value } else { value.cast(DType::F32) * weight.bitcast(DType::F32) }
                };
                if *width <= 4 {
                    return (1..*width).fold(tap(index(0)), |sum, number| sum + tap(index(number)));
                }
                let sum = Var::new(Val::float(0.0));
                repeat(0, *width, 1, |number| sum.update(|sum| sum + tap(number)));
                sum.get()
            }
            Self::Patches { of, image, output, window, groups } => {
                let (last, kernel) = (image.len() - 1, dims(&window.kernel));
                let at =
                    regroup(at, &[&[(*groups).into()], &output[..last], &kernel, &[&image[last] / *groups]].concat());
                let mut pixel = vec![at[1].clone()];
                pixel.extend(
                    (0..kernel.len()).map(|axis| {
                        slide(window, axis, at[2 + axis].value, at[1 + last + axis].value, &image[1 + axis])
                    }),
                );
                pixel.extend([at[0].clone(), at[2 * last].clone()]);
                of.read_or_zero(&pixel, guard & all_inside(&at))
            }
        }
    }
}

/// A 64-bit number from its words.
fn joined(low: &Dim, high: &Dim) -> Val {
    (word(high).cast(DType::U64) << 32) | word(low).cast(DType::U64)
}

/// The input position along a spatial axis that an output's tap reads.
pub fn slide(window: &Window, axis: usize, output: Val, tap: Val, size: &Dim) -> Digit {
    let value = output * window.strides[axis] + tap * window.dilations[axis] - &window.before[axis];
    counts_to(&(size + &window.before[axis] + &window.after[axis]));
    let is_padded = !(window.before[axis].is(0) && window.after[axis].is(0));
    if is_padded { Digit::checked(value, size) } else { Digit::new(value, size) }
}

/// The position of an axis of `size` that supplies a position of the padded axis.
fn unpad(digit: Digit, size: &Dim, before: &Dim, mode: PadMode) -> Digit {
    if digit.size == *size {
        return digit;
    }
    let shifted = digit.value - before;
    let wrapped =
        |period: Val| scalar::binary(Binary::Mod, shifted.cast(DType::I32), period.cast(DType::I32)).cast(DType::U32);
    let mirrored = |period: Val, last: Val| wrapped(period).below(size).select(wrapped(period), last - wrapped(period));
    let twice = || index(&(size * 2));
    let value = match mode {
        PadMode::Constant(_) => return Digit::checked(shifted, size),
        PadMode::Edge => (digit.value.max(before) - before).min(index(size) - 1),
        PadMode::Reflect => mirrored(twice() - 2, twice() - 2),
        PadMode::Symmetric => mirrored(twice(), twice() - 1),
        PadMode::Wrap => wrapped(index(size)),
    };
    Digit::new(value, size)
}

/// The position that an `int64` index names. If the index is `live` and outside the axis, the step's `check` of
/// this number fails.
pub fn resolve(given: Val, size: &Dim, live: Val, check: usize) -> Digit {
    let position = given.below(0).select(given + size, given);
    let inside = !position.below(0) & position.below(size);
    once_when(live & !inside, || {
        let words = [first_check() + check, index(size), given.cast(DType::U32), (given >> 32).cast(DType::U32)];
        // What follows from one bad index may be another, which says less.
        let fault = Array::global(Parameter::Fault, Space::Output, DType::U32);
        when(fault.load(index(0), Val::TRUE).equals(0), || fault.store(index(0), &words));
    });
    Digit { value: position.cast(DType::U32), size: size.clone(), inside }
}
