//! Prints PTX, which NVIDIA's driver assembles.

use std::fmt;

use corten_ir::{Binary, DType};
use rustc_hash::FxHashMap;

use super::put;
use crate::lang::{Array, Kernel, Operation, Parameter, Register, Space, Statement, Val};
use crate::target::Target;

/// Gives the address of the block's shared memory.
pub const SHARED_START: &str = "shared";

/// Upcoming memory is prefetched in pieces of this size.
pub const PREFETCH_BYTES: usize = 8192;

pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "pred",
        DType::U8 => "u8",
        DType::I8 => "s8",
        DType::U16 => "u16",
        DType::I16 => "s16",
        DType::U32 => "u32",
        DType::I32 => "s32",
        DType::U64 => "u64",
        DType::I64 => "s64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
        _ => unreachable!("no kernel computes in {dtype}"),
    }
}

/// The untyped form of a register of this type. Narrow elements sit in 32 bits.
fn bits_name(dtype: DType) -> &'static str {
    match dtype.size() {
        _ if dtype == DType::Bool => "pred",
        8 => "b64",
        _ => "b32",
    }
}

/// A value as an operand.
pub struct Spelled(pub Val);

impl fmt::Display for Spelled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.0.register, self.0.dtype) {
            (Some(register), DType::Bool) => write!(f, "%p{}", register.number),
            (Some(register), dtype) => write!(f, "%{}{}", if dtype.size() == 8 { 'd' } else { 'r' }, register.number),
            (None, DType::F32) => write!(f, "0f{:08X}", self.0.bits),
            (None, DType::F64) => write!(f, "0d{:016X}", self.0.bits),
            (None, _) => write!(f, "{:#x}", self.0.bits),
        }
    }
}

fn name(value: impl Into<Val>) -> Spelled {
    Spelled(value.into())
}

fn joined(values: impl IntoIterator<Item = Val>) -> String {
    values.into_iter().map(|value| name(value).to_string()).collect::<Vec<_>>().join(", ")
}

struct Printer {
    text: String,
    capability: u32,
    /// For each open branch or loop: its label, and whether it is a loop.
    scopes: Vec<(usize, bool)>,
    /// Narrow elements stay in the words in which they were loaded: each one's word, and its first bit there.
    packed: FxHashMap<Register, (Register, usize)>,
}

/// After its own parameters, a kernel takes the address and length of some memory to bring into the L2 cache for a
/// later kernel, and an address at which to note when it ended, or null.
pub fn print(kernel: &Kernel, target: &Target) -> String {
    let capability = target.capability.expect("only NVIDIA's cards take PTX");
    let mut printer = Printer { text: String::new(), capability, scopes: Vec::new(), packed: FxHashMap::default() };
    printer.header(kernel);
    kernel.body.iter().enumerate().for_each(|(label, statement)| printer.statement(statement, label));
    put!(printer.text, "ld.param.u64 %at, [clock];\nsetp.eq.u64 %q, %at, 0;\n@%q ret;");
    put!(printer.text, "mov.u32 %t, %tid.x;\nand.b32 %t, %t, 127;\nsetp.eq.u32 %q, %t, 0;");
    printer.text + "mov.u64 %now, %globaltimer;\n@%q red.global.max.u64 [%at], %now;\nret;\n}\n"
}

impl Printer {
    fn header(&mut self, kernel: &Kernel) {
        // A driver assembles PTX for any older target, and the older the version, the more drivers know it.
        let (version, target) = match self.capability {
            90 => ("8.1", "90a".to_owned()),
            91.. => ("8.0", "90".to_owned()),
            80.. => ("7.0", "80".to_owned()),
            75.. => ("7.0", "75".to_owned()),
            older => ("7.0", older.to_string()),
        };
        let text = &mut self.text;
        put!(text, ".version {version}\n.target sm_{target}\n.address_size 64");
        put!(text, ".extern .shared .align 1024 .b8 arrays[];\n.visible .entry {}(", Kernel::NAME);
        for (number, parameter) in kernel.parameters.iter().enumerate() {
            match parameter {
                Parameter::Size(_) | Parameter::FirstCheck => put!(text, ".param .u32 a{number},"),
                Parameter::TensorMap(_) => put!(text, ".param .align 64 .b8 a{number}[128],"),
                _ => put!(text, ".param .u64 a{number},"),
            }
        }
        put!(
            text,
            ".param .u64 upcoming,\n.param .u32 upcoming_bytes,\n.param .u64 clock)\n.maxntid {}, 1, 1",
            kernel.geometry.threads
        );
        if kernel.geometry.resident > 0 {
            put!(text, ".minnctapersm {}", kernel.geometry.resident);
        }
        let (registers, parameters) = (kernel.registers + 1, kernel.parameters.len() + 1);
        put!(text, "{{\n.reg .pred %q, %p<{registers}>;\n.reg .b16 %h<3>;\n.reg .b32 %t, %u, %v, %r<{registers}>;");
        put!(text, ".reg .b64 %at, %now, %a<{parameters}>, %d<{registers}>;");
        for (number, parameter) in kernel.parameters.iter().enumerate() {
            match parameter {
                Parameter::Size(_) | Parameter::FirstCheck => {}
                Parameter::TensorMap(_) => put!(text, "mov.u64 %at, a{number};\ncvta.param.u64 %a{number}, %at;"),
                _ => put!(text, "ld.param.u64 %at, [a{number}];\ncvta.to.global.u64 %a{number}, %at;"),
            }
        }
    }

    fn statement(&mut self, statement: &Statement, label: usize) {
        let text = &mut self.text;
        match statement {
            Statement::Let(to, operation, arguments) => self.compute(*to, *operation, arguments),
            Statement::Declare(_, None) => {}
            Statement::Declare(to, Some(value)) | Statement::Set(to, value) => {
                self.compute(*to, Operation::Copy, &[*value]);
            }
            Statement::Load { to, array, index, guard } => self.load(to, *array, *index, *guard),
            Statement::Store { values, array, index, guard } => {
                let (address, dtype) = (self.address(*array, *index), values[0].dtype);
                let access = access("st", *array, values.len(), 8 * dtype.size(), *guard);
                put!(self.text, "{access} {address}, {{{}}};", joined(values.iter().copied()));
            }
            Statement::If(condition) => {
                self.scopes.push((label, false));
                put!(text, "@!{} bra end{label};", name(*condition));
            }
            Statement::Else => {
                let (opening, _) = self.scopes.pop().expect("every else has its if");
                self.scopes.push((label, false));
                put!(text, "bra end{label};\nend{opening}:");
            }
            Statement::Loop => {
                self.scopes.push((label, true));
                put!(text, "top{label}:\n.pragma \"nounroll\";");
            }
            Statement::BreakUnless(condition) => {
                put!(text, "@!{} bra end{};", name(*condition), self.scopes[self.scopes.len() - 1].0);
            }
            Statement::End => match self.scopes.pop().expect("every end has its start") {
                (label, true) => put!(text, "bra top{label};\nend{label}:"),
                (label, false) => put!(text, "end{label}:"),
            },
            Statement::Barrier => put!(text, "bar.sync 0;"),
            Statement::AwaitInputs | Statement::AdmitNext | Statement::PrefetchUpcoming if self.capability < 90 => {}
            Statement::AwaitInputs => put!(text, "griddepcontrol.wait;"),
            Statement::AdmitNext => put!(text, "griddepcontrol.launch_dependents;"),
            Statement::PrefetchUpcoming => self.prefetch_upcoming(label),
            Statement::Ptx(instructions, _) => put!(text, "{instructions}"),
        }
    }

    fn prefetch_upcoming(&mut self, label: usize) {
        let text = &mut self.text;
        put!(text, "ld.param.u32 %u, [upcoming_bytes];");
        put!(text, "mov.u32 %t, %ctaid.x;\nmul.lo.u32 %t, %t, {PREFETCH_BYTES};\nnext{label}:");
        put!(text, "setp.ge.u32 %q, %t, %u;\n@%q bra done{label};");
        put!(text, "ld.param.u64 %at, [upcoming];\ncvt.u64.u32 %now, %t;\nadd.u64 %at, %at, %now;");
        put!(text, "cp.async.bulk.prefetch.L2.global [%at], {PREFETCH_BYTES};");
        put!(text, "mov.u32 %v, %nctaid.x;\nmad.lo.u32 %t, %v, {PREFETCH_BYTES}, %t;\nbra next{label};\ndone{label}:");
    }

    fn address(&mut self, array: Array, index: Val) -> String {
        let (size, base) = (array.dtype.size(), name(Val { bits: 0, ..index }));
        let offset = i64::from(index.bits as i32) * size as i64;
        if array.space == Space::Shared {
            put!(self.text, "mov.u32 %t, arrays;\nmad.lo.u32 %t, {base}, {size}, %t;");
            return format!("[%t+{}]", offset + array.place as i64);
        }
        put!(self.text, "mul.wide.s32 %at, {base}, {size};\nadd.s64 %at, %at, %a{};", array.place);
        if i32::try_from(offset).is_ok() {
            return format!("[%at+{offset}]");
        }
        put!(self.text, "add.s64 %at, %at, {offset};");
        "[%at]".to_owned()
    }

    fn load(&mut self, to: &[Register], array: Array, index: Val, guard: Val) {
        let size = array.dtype.size();
        let per_word = (4 / size).clamp(1, to.len());
        for word in to.chunks(per_word) {
            self.packed.extend(word.iter().enumerate().map(|(lane, &element)| (element, (word[0], 8 * size * lane))));
            if guard != Val::TRUE {
                put!(self.text, "mov.{} {}, 0;", bits_name(array.dtype), name(word[0]));
            }
        }
        let (address, words) = (self.address(array, index), to.iter().step_by(per_word).map(|&word| word.into()));
        let access = access("ld", array, words.len(), 8 * size * per_word, guard);
        put!(self.text, "{access} {{{}}}, {address};", joined(words));
    }

    fn word_of(&self, element: Val) -> (Val, usize) {
        let packed = element.register.and_then(|register| self.packed.get(&register));
        packed.map_or((element, 0), |&(word, bit)| (word.into(), bit))
    }

    fn compute(&mut self, to: Register, operation: Operation, arguments: &[Val]) {
        let (kind, bits, result) = (type_name(to.dtype), bits_name(to.dtype), name(to));
        let instruction = match operation {
            Operation::Cast => return self.cast(to, arguments[0]),
            Operation::Binary(op) => return self.binary(to, op, arguments[0], arguments[1]),
            Operation::Join => {
                let ((low, low_bit), (high, high_bit)) = (self.word_of(arguments[0]), self.word_of(arguments[1]));
                let bytes = 0x5410 + low_bit / 8 * 0x11 + high_bit / 8 * 0x1100;
                return match (low == high, low_bit, high_bit) {
                    (true, 0, 16) => put!(self.text, "mov.b32 {result}, {};", name(low)),
                    _ => put!(self.text, "prmt.b32 {result}, {}, {bytes};", joined([low, high])),
                };
            }
            Operation::Select => {
                return put!(self.text, "selp.{kind} {result}, {};", joined([1, 2, 0].map(|at| arguments[at])));
            }
            Operation::Shuffle(mask) => {
                return put!(self.text, "shfl.sync.bfly.b32 {result}, {}, {mask}, 31, -1;", name(arguments[0]));
            }
            Operation::Thread => return put!(self.text, "mov.u32 {result}, %tid.x;"),
            Operation::Block => return put!(self.text, "mov.u32 {result}, %ctaid.x;"),
            Operation::Blocks => return put!(self.text, "mov.u32 {result}, %nctaid.x;"),
            Operation::Size(number) => return put!(self.text, "ld.param.u32 {result}, [a{number}];"),
            Operation::Ptx(SHARED_START) => return put!(self.text, "mov.u32 {result}, arrays;"),
            Operation::Ptx(instruction) => instruction.to_owned(),
            Operation::Copy | Operation::Bitcast => format!("mov.{bits}"),
            Operation::MultiplyAdd => format!("fma.rn.{kind}"),
            Operation::Neg => format!("neg.{kind}"),
            Operation::Abs => format!("abs.{kind}"),
            Operation::Not => format!("not.{bits}"),
            Operation::Floor => format!("cvt.rmi.{kind}.{kind}"),
            Operation::Ceil => format!("cvt.rpi.{kind}.{kind}"),
            Operation::Round => format!("cvt.rni.{kind}.{kind}"),
            Operation::Sqrt => format!("sqrt.rn.{kind}"),
            Operation::Exp2 => "ex2.approx.ftz.f32".to_owned(),
            Operation::Log2 => "lg2.approx.ftz.f32".to_owned(),
            Operation::Reciprocal => "rcp.approx.ftz.f32".to_owned(),
            Operation::ReciprocalSqrt => "rsqrt.approx.f32".to_owned(),
        };
        put!(self.text, "{instruction} {result}, {};", joined(arguments.iter().copied()));
    }

    fn binary(&mut self, to: Register, op: Binary, a: Val, b: Val) {
        let (kind, bits, is_float) = (type_name(a.dtype), bits_name(a.dtype), a.dtype.is_float());
        let (result, operands) = (name(to), joined([a, b]));
        let (instruction, kind) = match op {
            Binary::Add => ("add", kind),
            Binary::Sub => ("sub", kind),
            Binary::Mul => (if is_float { "mul" } else { "mul.lo" }, kind),
            Binary::Div if a.dtype == DType::U32 && b.register.is_none() && b.bits > 2 => {
                return self.divide(to, a, b.bits);
            }
            Binary::Div => (if is_float { "div.rn" } else { "div" }, kind),
            Binary::Rem => ("rem", kind),
            Binary::Min | Binary::Max => {
                let which = if op == Binary::Min { "min" } else { "max" };
                if a.dtype == DType::F32 && self.capability >= 80 {
                    return put!(self.text, "{which}.NaN.f32 {result}, {operands};");
                }
                put!(self.text, "{which}.{kind} {result}, {operands};");
                if is_float {
                    put!(self.text, "setp.nan.{kind} %q, {operands};\n@%q add.{kind} {result}, {operands};");
                }
                return;
            }
            Binary::And => ("and", bits),
            Binary::Or => ("or", bits),
            Binary::Xor => ("xor", bits),
            Binary::ShiftLeft | Binary::ShiftRight => {
                let (which, kind) = if op == Binary::ShiftLeft { ("shl", bits) } else { ("shr", kind) };
                put!(self.text, "cvt.u32.u{} %t, {};", 8 * b.dtype.size(), name(b));
                return put!(self.text, "{which}.{kind} {result}, {}, %t;", name(a));
            }
            Binary::Equal => ("setp.eq", kind),
            Binary::Less => ("setp.lt", kind),
            Binary::LessOrEqual => ("setp.le", kind),
            _ => unreachable!("{op:?} is built from other operations"),
        };
        put!(self.text, "{instruction}.{kind} {result}, {operands};");
    }

    /// Divides by a constant above two as Granlund and Montgomery do, which the assembler does not.
    fn divide(&mut self, to: Register, dividend: Val, divisor: u64) {
        let (result, dividend, shift) = (name(to), name(dividend), divisor.ilog2());
        let factor = (1u64 << (32 + shift)).div_ceil(divisor);
        if factor * divisor - (1 << (32 + shift)) <= 1 << shift {
            return put!(self.text, "mul.hi.u32 %t, {dividend}, {factor};\nshr.u32 {result}, %t, {shift};");
        }
        let factor = (1u128 << (33 + shift)).div_ceil(divisor.into()) as u32;
        put!(self.text, "mul.hi.u32 %t, {dividend}, {factor};\nsub.u32 %u, {dividend}, %t;\nshr.u32 %u, %u, 1;");
        put!(self.text, "add.u32 %t, %t, %u;\nshr.u32 {result}, %t, {shift};");
    }

    fn cast(&mut self, to: Register, from: Val) {
        let (word, bit) = self.word_of(from);
        let (text, result, word) = (&mut self.text, name(to), name(word));
        let (target, source) = (type_name(to.dtype), type_name(from.dtype));
        match (from.dtype, to.dtype) {
            (DType::F16, _) => put!(text, "mov.b32 {{%h0, %h1}}, {word};\ncvt.f32.f16 {result}, %h{};", bit / 16),
            (DType::BF16, _) if bit == 0 => put!(text, "shl.b32 {result}, {word}, 16;"),
            (DType::BF16, _) => put!(text, "and.b32 {result}, {word}, 0xffff0000;"),
            (_, DType::BF16) if self.capability < 80 => {
                put!(text, "bfe.u32 %t, {word}, 16, 1;\nadd.u32 %t, %t, {word};\nadd.u32 %t, %t, 0x7fff;");
                put!(text, "shr.u32 %t, %t, 16;\nsetp.nan.f32 %q, {word}, {word};\nselp.b32 {result}, 0x7fff, %t, %q;");
            }
            (_, DType::F16 | DType::BF16) => put!(text, "cvt.rn.{target}.f32 %h0, {word};\ncvt.u32.u16 {result}, %h0;"),
            (narrow, _) if narrow.size() < 4 => {
                put!(text, "bfe.{}32 {result}, {word}, {bit}, {};", &source[..1], 8 * narrow.size());
            }
            (_, narrow) if narrow.size() < 4 => put!(text, "mov.b32 {result}, {word};"),
            (DType::F32, DType::F64) => put!(text, "cvt.f64.f32 {result}, {word};"),
            _ if to.dtype.is_float() => put!(text, "cvt.rn.{target}.{source} {result}, {word};"),
            _ if from.dtype.is_float() => put!(text, "cvt.rzi.{target}.{source} {result}, {word};"),
            _ => put!(text, "cvt.{target}.{source} {result}, {word};"),
        }
    }
}

/// A load or store, up to its operands.
fn access(verb: &str, array: Array, count: usize, bits: usize, guard: Val) -> String {
    let guard = if guard == Val::TRUE { String::new() } else { format!("@{} ", name(guard)) };
    // The assembler may move a non-coherent load ahead of the wait for the previous kernel, so only weights use it.
    let space = match array.space {
        Space::Shared => "shared",
        Space::Weights => "global.nc",
        Space::Input | Space::Output => "global",
    };
    let vector = if count > 1 { format!(".v{count}") } else { String::new() };
    format!("{guard}{verb}.{space}{vector}.b{bits}")
}
