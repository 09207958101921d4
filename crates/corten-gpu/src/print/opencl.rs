//! Prints OpenCL C 1.2. Halves are only stored and converted, so they need no extension.

use corten_ir::{Binary, DType};

use super::{put, symbol};
use crate::lang::{Array, Kernel, Operation, Parameter, Register, Space, Statement, Val};

pub const PRELUDE: &str = "\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
float from_f16(ushort x) { return as_half(x); }
ushort to_f16(float x) { return as_ushort(convert_half_rte(x)); }
#else
float from_f16(ushort x) { return vload_half(0, (const half *)&x); }
ushort to_f16(float x) { ushort y; vstore_half_rte(x, 0, (half *)&y); return y; }
#endif
float from_bf16(ushort x) { return as_float((uint)x << 16); }
ushort to_bf16(float x) { return isnan(x) ? 0x7fff : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16; }
";

/// Whose way a device has for the threads of a subgroup to read each other's registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shuffles {
    Khronos,
    Intel,
    Nvidia,
}

impl Shuffles {
    fn definition(self) -> &'static str {
        match self {
            Self::Khronos => "#define shuffle_xor sub_group_shuffle_xor",
            Self::Intel => "#define shuffle_xor intel_sub_group_shuffle_xor",
            Self::Nvidia => {
                r#"uint shuffle_xor(uint x, uint mask) {
                    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(mask));
                    return x;
                }"#
            }
        }
    }
}

pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "uchar",
        DType::I8 => "char",
        DType::U16 | DType::F16 | DType::BF16 => "ushort",
        DType::I16 => "short",
        DType::U32 => "uint",
        DType::I32 => "int",
        DType::U64 => "ulong",
        DType::I64 => "long",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => unreachable!("no kernel computes in {dtype}"),
    }
}

fn vector_name(dtype: DType, lanes: usize) -> String {
    if lanes == 1 { type_name(dtype).to_owned() } else { format!("{}{lanes}", type_name(dtype)) }
}

fn name(value: impl Into<Val>) -> String {
    let Val { dtype, register, bits } = value.into();
    match (register, dtype) {
        (Some(register), _) if bits == 0 => format!("r{}", register.number),
        (Some(register), _) => format!("(r{} + {bits}u)", register.number),
        (None, DType::U32) => format!("{bits}u"),
        (None, DType::F32) => format!("as_float({bits:#x}u)"),
        (None, DType::F64) => format!("as_double({bits:#x}ul)"),
        (None, _) => format!("({}){bits}ul", type_name(dtype)),
    }
}

pub fn print(kernel: &Kernel, shuffles: Option<Shuffles>) -> String {
    let parameters: Vec<String> = (0..kernel.parameters.len()).map(|number| declaration(kernel, number)).collect();
    let mut text = PRELUDE.to_owned();
    shuffles.into_iter().for_each(|shuffles| put!(text, "{}", shuffles.definition()));
    text + &function(kernel, Kernel::NAME, &parameters.join(", "), "")
}

/// Declares a parameter. No two are the same buffer, unless both are only read.
pub fn declaration(kernel: &Kernel, number: usize) -> String {
    match kernel.parameters[number] {
        Parameter::Size(_) | Parameter::FirstCheck => format!("uint a{number}"),
        _ if kernel.writes(number) => format!("global void *restrict a{number}"),
        _ => format!("global const void *restrict a{number}"),
    }
}

/// The kernel as a function of `parameters`. Those and the lines of `opening` must declare all of its own.
pub fn function(kernel: &Kernel, name: &str, parameters: &str, opening: &str) -> String {
    let mut text = format!("kernel __attribute__((reqd_work_group_size({}, 1, 1)))\n", kernel.geometry.threads);
    put!(text, "void {name}({parameters}) {{");
    for (array, len) in kernel.shared.iter().filter(|(_, len)| *len > 0) {
        put!(text, "local {} s{}[{len}] __attribute__((aligned(16)));", type_name(array.dtype), array.place);
    }
    text += opening;
    kernel.body.iter().for_each(|statement| print_statement(&mut text, statement));
    text + "}\n"
}

fn print_statement(text: &mut String, statement: &Statement) {
    let declared = |register: &Register| format!("{} {}", type_name(register.dtype), name(*register));
    match statement {
        Statement::Let(to, operation, arguments) => {
            put!(text, "{} = {};", declared(to), expression(to.dtype, *operation, arguments));
        }
        Statement::Declare(to, None) => put!(text, "{};", declared(to)),
        Statement::Declare(to, Some(value)) => put!(text, "{} = {};", declared(to), name(*value)),
        Statement::Set(to, value) => put!(text, "{} = {};", name(*to), name(*value)),
        Statement::Load { to, array, index, guard } => {
            let (kind, first) = (vector_name(array.dtype, to.len()), to[0].number);
            let place = place(*array, *index, to.len(), "const ");
            put!(text, "{kind} v{first} = {} ? {place} : ({kind})0;", name(*guard));
            for (lane, register) in to.iter().enumerate() {
                let component = if to.len() > 1 { format!(".s{lane:x}") } else { String::new() };
                put!(text, "{} = v{first}{component};", declared(register));
            }
        }
        Statement::Store { values, array, index, guard } => {
            let (kind, place) = (vector_name(array.dtype, values.len()), place(*array, *index, values.len(), ""));
            let values: Vec<String> = values.iter().copied().map(name).collect();
            put!(text, "if ({}) {place} = ({kind})({});", name(*guard), values.join(", "));
        }
        Statement::If(condition) => put!(text, "if ({}) {{", name(*condition)),
        Statement::Else => put!(text, "}} else {{"),
        Statement::Loop => put!(text, "for (;;) {{"),
        Statement::BreakUnless(condition) => put!(text, "if (!{}) break;", name(*condition)),
        Statement::End => put!(text, "}}"),
        Statement::Barrier => put!(text, "barrier(CLK_LOCAL_MEM_FENCE);"),
        Statement::AwaitInputs | Statement::AdmitNext | Statement::PrefetchUpcoming => {}
        Statement::Ptx(..) => unreachable!("templates use PTX only where the target has it"),
    }
}

fn place(array: Array, index: Val, lanes: usize, qualifier: &str) -> String {
    let (vector, element, number) = (vector_name(array.dtype, lanes), type_name(array.dtype), array.place);
    // As a signed number added on its own, the constant can become part of the instruction.
    let index = format!("(int){} + {}", name(Val { bits: 0, ..index }), index.bits as i32);
    match array.space {
        Space::Shared => format!("*(local {vector} *)(s{number} + {index})"),
        _ => format!("*(global {qualifier}{vector} *)((global {qualifier}{element} *)a{number} + {index})"),
    }
}

fn expression(dtype: DType, operation: Operation, arguments: &[Val]) -> String {
    let names: Vec<String> = arguments.iter().copied().map(name).collect();
    let function = match operation {
        Operation::Binary(op) => return binary(op, arguments[0].dtype, &names[0], &names[1]),
        Operation::Select => return format!("{} ? {} : {}", names[0], names[1], names[2]),
        Operation::Shuffle(mask) => {
            return format!("as_{}(shuffle_xor(as_uint({}), {mask}u))", type_name(dtype), names[0]);
        }
        Operation::Thread => return "get_local_id(0)".to_owned(),
        Operation::Block => return "get_group_id(0)".to_owned(),
        Operation::Blocks => return "get_num_groups(0)".to_owned(),
        Operation::Size(number) => return format!("a{number}"),
        Operation::Bitcast => &format!("as_{}", type_name(dtype)),
        Operation::Cast => match (arguments[0].dtype, dtype) {
            (DType::F16, _) => "from_f16",
            (DType::BF16, _) => "from_bf16",
            (_, DType::F16) => "to_f16",
            (_, DType::BF16) => "to_bf16",
            _ => &format!("({})", type_name(dtype)),
        },
        Operation::Copy => "",
        Operation::MultiplyAdd => "fma",
        Operation::Neg => "-",
        Operation::Abs if dtype.is_float() => "fabs",
        Operation::Abs => "abs",
        Operation::Not if dtype == DType::Bool => "!",
        Operation::Not => "~",
        Operation::Floor => "floor",
        Operation::Ceil => "ceil",
        Operation::Round => "rint",
        Operation::Sqrt => "sqrt",
        Operation::Exp2 => "exp2",
        Operation::Log2 => "log2",
        Operation::Reciprocal => "1.0f / ",
        Operation::ReciprocalSqrt => "rsqrt",
        Operation::Ptx(_) | Operation::Join => unreachable!("templates use PTX only where the target has it"),
    };
    format!("{function}({})", names.join(", "))
}

fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    match (dtype, op) {
        (_, Binary::Min) => format!("{a} < {b} || {a} != {a} ? {a} : {b}"),
        (_, Binary::Max) => format!("{a} > {b} || {a} != {a} ? {a} : {b}"),
        // Signed overflow is undefined in C, and must wrap.
        (DType::I32 | DType::I64, Binary::Add | Binary::Sub | Binary::Mul) => {
            format!("(u{0}){a} {1} (u{0}){b}", type_name(dtype), symbol(op))
        }
        _ => format!("{a} {} {b}", symbol(op)),
    }
}
