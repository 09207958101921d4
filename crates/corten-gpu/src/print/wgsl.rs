//! Prints WGSL, with naga's 64-bit types where a kernel uses them.
//!
//! WGSL has neither pointer casts nor narrow types. So every array holds words or vectors of words, and a narrow
//! register is a word whose upper bits mean nothing.

use std::collections::BTreeMap;

use corten_ir::{Binary, DType};

use super::{put, symbol};
use crate::lang::{Array, Kernel, Operation, Register, Space, Statement, Val};

/// Constants pass through functions, since a constant expression may not be infinite or overflow. Compilers may assume
/// that no float is a NaN, so those are told by their bits. Their division is inexact even for whole quotients.
const PRELUDE: &str = "\
fn as_i32(x: u32) -> i32 { return bitcast<i32>(x); }
fn as_f32(x: u32) -> f32 { return bitcast<f32>(x); }
fn is_nan_f32(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn to_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fffu, is_nan_f32(x));
}
fn divide(a: f32, b: f32) -> f32 {
    let rough = a / b;
    let refined = fma(fma(-rough, b, a), 1.0 / b, rough);
    return select(rough, refined, (bitcast<u32>(refined) & 0x7fffffffu) - 1u < 0x7f7fffffu);
}
";
const FOR_I64: &str = "\
fn as_i64(x: u64) -> i64 { return bitcast<i64>(x); }
";
const FOR_F64: &str = "\
enable wgpu_f64;
fn as_f64(x: u64) -> f64 { return bitcast<f64>(x); }
fn is_nan_f64(x: f64) -> bool { return (bitcast<u64>(x) & 0x7ffffffffffffffflu) > 0x7ff0000000000000lu; }
";

fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I32 => "i32",
        DType::U64 => "u64",
        DType::I64 => "i64",
        DType::F32 => "f32",
        DType::F64 => "f64",
        _ => "u32",
    }
}

fn words_name(words: usize) -> String {
    if words == 1 { "u32".to_owned() } else { format!("vec{words}<u32>") }
}

fn name(value: impl Into<Val>) -> String {
    let Val { dtype, register, bits } = value.into();
    match (register, dtype) {
        (Some(register), _) if bits == 0 => format!("r{}", register.number),
        (Some(register), _) => format!("(r{} + {bits}u)", register.number),
        (None, DType::Bool) => (bits != 0).to_string(),
        (None, DType::I32 | DType::F32) => format!("as_{}({bits:#x}u)", type_name(dtype)),
        (None, DType::I64 | DType::F64) => format!("as_{}({bits:#x}lu)", type_name(dtype)),
        (None, DType::U64) => format!("{bits}lu"),
        (None, _) => format!("{bits}u"),
    }
}

fn array_name(array: Array) -> String {
    format!("{}{}", if array.space == Space::Shared { 's' } else { 'a' }, array.place)
}

/// The bytes in each element of an array as it is declared. Below a word, the words are atomic.
#[derive(Clone, Copy)]
struct Granule(usize);

impl Granule {
    fn words(self) -> usize {
        self.0.div_ceil(4)
    }

    fn is_atomic(self) -> bool {
        self.0 < 4
    }

    fn declared(self) -> String {
        if self.is_atomic() { "atomic<u32>".to_owned() } else { words_name(self.words()) }
    }
}

/// An array is as wide as its widest access, but no wider than any store: writing part of a vector may write all of it.
fn granules(kernel: &Kernel) -> BTreeMap<String, Granule> {
    let mut bounds = BTreeMap::new();
    for (array, lanes, is_store) in kernel.accesses() {
        let (widest, narrowest_store) = bounds.entry(array_name(array)).or_insert((4, 16));
        let bytes = lanes * array.dtype.size();
        *widest = bytes.max(*widest);
        *narrowest_store = if is_store { bytes.min(*narrowest_store) } else { *narrowest_store };
    }
    bounds.into_iter().map(|(name, (widest, narrowest_store))| (name, Granule(widest.min(narrowest_store)))).collect()
}

struct Printer {
    text: String,
    granules: BTreeMap<String, Granule>,
}

/// Binding 0 holds the number of blocks, and then a word for each parameter. A parameter that is memory has the binding
/// after its number. Blocks may be started in rows, and more of them than are needed.
pub fn print(kernel: &Kernel) -> String {
    let mut printer = Printer { text: String::new(), granules: granules(kernel) };
    printer.header(kernel);
    kernel.body.iter().for_each(|statement| printer.statement(statement));
    let helpers = |kind: &str, helpers| if printer.text.contains(kind) { helpers } else { "" };
    [helpers("f64", FOR_F64), helpers("i64", FOR_I64), PRELUDE, &printer.text, "}\n"].concat()
}

impl Printer {
    fn header(&mut self, kernel: &Kernel) {
        let text = &mut self.text;
        put!(text, "@group(0) @binding(0) var<uniform> sizes: array<vec4<u32>, {}>;", kernel.parameters.len() / 4 + 1);
        for number in 0..kernel.parameters.len() {
            let Some(granule) = self.granules.get(&format!("a{number}")) else { continue };
            let (binding, mode) = (number + 1, if kernel.writes(number) { "read_write" } else { "read" });
            put!(text, "@group(0) @binding({binding}) var<storage, {mode}> a{number}: array<{}>;", granule.declared());
        }
        for &(array, len) in &kernel.shared {
            let Some(granule) = self.granules.get(&array_name(array)) else { continue };
            let len = (len * array.dtype.size()).div_ceil(4 * granule.words());
            put!(text, "var<workgroup> {}: array<{}, {len}>;", array_name(array), granule.declared());
        }
        put!(text, "@compute @workgroup_size({}) fn {}(", kernel.geometry.threads, Kernel::NAME);
        put!(text, "@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>,");
        put!(text, "@builtin(num_workgroups) groups: vec3<u32>) {{");
        put!(text, "let block = group.y * groups.x + group.x;\nif block >= sizes[0].x {{ return; }}");
    }

    fn statement(&mut self, statement: &Statement) {
        let text = &mut self.text;
        match statement {
            Statement::Let(to, operation, arguments) => {
                put!(text, "let {} = {};", name(*to), expression(to.dtype, *operation, arguments));
            }
            Statement::Declare(to, value) => {
                put!(text, "var {} = {};", name(*to), name(value.unwrap_or(Val::zero(to.dtype))));
            }
            Statement::Set(to, value) => put!(text, "{} = {};", name(*to), name(*value)),
            Statement::Load { to, array, index, guard } => self.load(to, *array, *index, *guard),
            Statement::Store { values, array, index, guard } => self.store(values, *array, *index, *guard),
            Statement::If(condition) => put!(text, "if {} {{", name(*condition)),
            Statement::Else => put!(text, "}} else {{"),
            Statement::Loop => put!(text, "loop {{"),
            Statement::BreakUnless(condition) => put!(text, "if !{} {{ break; }}", name(*condition)),
            Statement::End => put!(text, "}}"),
            Statement::Barrier => put!(text, "workgroupBarrier();"),
            Statement::AwaitInputs | Statement::AdmitNext | Statement::PrefetchUpcoming => {}
            Statement::Ptx(..) => unreachable!("templates use PTX only where the target has it"),
        }
    }

    /// The granules that hold so many `words` from element `index` on.
    fn places(&self, array: Array, index: Val, words: usize) -> (Granule, Vec<String>) {
        let (granule, size) = (self.granules[&array_name(array)], array.dtype.size());
        let per_granule = 4 * granule.words() / size;
        let first = match per_granule {
            0 => format!("{} * 2u", name(index)),
            1 => name(index),
            // No index into shared memory wraps, so its constant can become part of the instruction.
            _ if array.space == Space::Shared && words >= granule.words() && size >= 4 => {
                format!("{} / {per_granule}u + {}u", name(Val { bits: 0, ..index }), index.bits as usize / per_granule)
            }
            _ => format!("{} / {per_granule}u", name(index)),
        };
        let place = |number: usize| format!("{}[{first} + {number}u]", array_name(array));
        (granule, (0..words.div_ceil(granule.words())).map(place).collect())
    }

    fn load(&mut self, to: &[Register], array: Array, index: Val, guard: Val) {
        let (size, vector) = (array.dtype.size(), format!("v{}", to[0].number));
        let words = (to.len() * size).div_ceil(4);
        let (granule, places) = self.places(array, index, words);
        let parts: Vec<String> = match granule.words() {
            _ if granule.is_atomic() => places.iter().map(|place| format!("atomicLoad(&{place})")).collect(),
            wider if wider > words => {
                let first = format!("{} % {}u * {size}u / 4u", name(index), 4 * wider / size);
                (0..words).map(|word| format!("{}[{first} + {word}u]", places[0])).collect()
            }
            _ => places,
        };
        let mut loaded = format!("{}({})", words_name(words), parts.join(", "));
        if to.len() * size < 4 {
            loaded = format!("{loaded} >> {}", bit_in_word(index, size));
        }
        match guard {
            Val::TRUE => put!(self.text, "let {vector} = {loaded};"),
            _ => put!(
                self.text,
                "var {vector} = {}(0u); if {} {{ {vector} = {loaded}; }}",
                words_name(words),
                name(guard)
            ),
        }
        let word = |word: usize| if words == 1 { vector.clone() } else { format!("{vector}[{word}]") };
        for (lane, &register) in to.iter().enumerate() {
            let (first, kind) = (lane * size / 4, type_name(array.dtype));
            let element = match size {
                8 => format!("bitcast<{kind}>(u64({}) | (u64({}) << 32u))", word(first), word(first + 1)),
                4 => format!("bitcast<{kind}>({})", word(first)),
                _ => format!("{} >> {}u", word(first), lane * size % 4 * 8),
            };
            put!(self.text, "let {} = {element};", name(register));
        }
    }

    fn store(&mut self, values: &[Val], array: Array, index: Val, guard: Val) {
        let (size, words) = (array.dtype.size(), words_of(values, array.dtype.size()));
        let (granule, places) = self.places(array, index, words.len());
        put!(self.text, "if {} {{", name(guard));
        for (place, words) in places.iter().zip(words.chunks(granule.words())) {
            let value = format!("{}({})", words_name(words.len()), words.join(", "));
            if values.len() * size < 4 {
                // Other threads write the rest of the word.
                let (mask, shift) = ((1 << (8 * values.len() * size)) - 1, bit_in_word(index, size));
                put!(self.text, "atomicAnd(&{place}, ~({mask}u << {shift})); atomicOr(&{place}, {value} << {shift});");
            } else if granule.is_atomic() {
                put!(self.text, "atomicStore(&{place}, {value});");
            } else {
                put!(self.text, "{place} = {value};");
            }
        }
        put!(self.text, "}}");
    }
}

fn bit_in_word(index: Val, size: usize) -> String {
    format!("({} % {}u * {}u)", name(index), 4 / size, 8 * size)
}

/// Elements of `size` bytes as the words in which memory holds them.
fn words_of(values: &[Val], size: usize) -> Vec<String> {
    let half = |value: Val, shift: usize| format!("u32(bitcast<u64>({}) >> {shift}u)", name(value));
    let field = |(lane, &value): (usize, &Val)| {
        format!("(({} & {}u) << {}u)", name(value), (1 << (8 * size)) - 1, 8 * size * lane)
    };
    match size {
        8 => values.iter().flat_map(|&value| [half(value, 0), half(value, 32)]).collect(),
        4 => values.iter().map(|&value| format!("bitcast<u32>({})", name(value))).collect(),
        _ => values
            .chunks(4 / size)
            .map(|word| word.iter().enumerate().map(field).collect::<Vec<_>>().join(" | "))
            .collect(),
    }
}

fn expression(dtype: DType, operation: Operation, arguments: &[Val]) -> String {
    let names: Vec<String> = arguments.iter().copied().map(name).collect();
    let function = match operation {
        // naga will not narrow a 64-bit constant.
        Operation::Binary(op @ (Binary::ShiftLeft | Binary::ShiftRight)) => {
            let count = arguments[1].register.map_or(arguments[1].bits.to_string(), |_| names[1].clone());
            return format!("{} {} u32({count})", names[0], symbol(op));
        }
        Operation::Binary(op) => return binary(op, arguments[0].dtype, &names[0], &names[1]),
        Operation::Cast => return cast(arguments[0].dtype, dtype, &names[0]),
        Operation::Select => return format!("select({}, {}, {})", names[2], names[1], names[0]),
        Operation::Shuffle(mask) => return format!("subgroupShuffleXor({}, {mask}u)", names[0]),
        Operation::Thread => return "thread".to_owned(),
        Operation::Block => return "block".to_owned(),
        Operation::Blocks => return "sizes[0].x".to_owned(),
        Operation::Size(number) => return format!("sizes[{}][{}]", (number + 1) / 4, (number + 1) % 4),
        Operation::Bitcast => &format!("bitcast<{}>", type_name(dtype)),
        Operation::Copy => "",
        Operation::MultiplyAdd => "fma",
        Operation::Neg => "-",
        Operation::Abs => "abs",
        Operation::Not if dtype == DType::Bool => "!",
        Operation::Not => "~",
        Operation::Floor => "floor",
        Operation::Ceil => "ceil",
        Operation::Round => "round",
        Operation::Sqrt => "sqrt",
        Operation::Exp2 => "exp2",
        Operation::Log2 => "log2",
        Operation::Reciprocal => "1.0 / ",
        Operation::ReciprocalSqrt => "inverseSqrt",
        Operation::Ptx(_) | Operation::Join => unreachable!("templates use PTX only where the target has it"),
    };
    format!("{function}({})", names.join(", "))
}

fn cast(from: DType, to: DType, value: &str) -> String {
    match (from, to) {
        (DType::F16, _) => format!("unpack2x16float({value}).x"),
        (DType::BF16, _) => format!("as_f32({value} << 16u)"),
        (_, DType::F16) => format!("pack2x16float(vec2({value}, 0.0))"),
        (_, DType::BF16) => format!("to_bf16({value})"),
        (DType::U8 | DType::U16, _) => format!("i32(extractBits({value}, 0u, {}u))", 8 * from.size()),
        (DType::I8 | DType::I16, _) => format!("extractBits(i32({value}), 0u, {}u)", 8 * from.size()),
        // naga extends by the sign of the wider type, so the width changes first.
        (DType::I32, DType::U64) => format!("u64(i64({value}))"),
        (DType::U32, DType::I64) => format!("i64(u64({value}))"),
        _ => format!("{}({value})", type_name(to)),
    }
}

fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    let (is_float, kind) = (dtype.is_float(), type_name(dtype));
    match op {
        Binary::Min if is_float => format!("select({b}, {a}, ({a} < {b}) | is_nan_{kind}({a}))"),
        Binary::Max if is_float => format!("select({b}, {a}, ({a} > {b}) | is_nan_{kind}({a}))"),
        Binary::Min => format!("min({a}, {b})"),
        Binary::Max => format!("max({a}, {b})"),
        Binary::Equal if is_float && a == b => format!("!is_nan_{kind}({a})"),
        Binary::Div if dtype == DType::F32 => format!("divide({a}, {b})"),
        // Vulkan leaves the remainder of a negative number undefined.
        Binary::Rem => format!("{a} - {a} / {b} * {b}"),
        Binary::Xor if dtype == DType::Bool => format!("{a} != {b}"),
        // The brackets keep a comparison from being read as a template.
        _ => format!("({a} {} {b})", symbol(op)),
    }
}
