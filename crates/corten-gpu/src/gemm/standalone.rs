//! A product's kernels as OpenCL C that needs nothing of Corten.

use corten_compile::Gemm;
use corten_ir::{DType, Dim, Result, bail};
use serde::Serialize;

use super::Multiplier;
use super::choice::Choice;
use super::problem::{ADDEND, ALPHA, BETA, LEFT, PARTIAL_SUMS, Problem, RIGHT};
use crate::lang::{Kernel, Manner, Parameter, trace};
use crate::print::opencl;
use crate::target::Target;
use crate::templates::Template;
use crate::templates::product::Tiling;

#[derive(Clone, Debug, Serialize)]
pub struct GemmSource {
    /// It starts with a comment that says how to call it.
    pub text: String,
    /// In the order in which they must run. All take `a, b, c, workspace, alpha, beta`.
    pub launches: Vec<GemmLaunch>,
    /// With zero, the workspace may be null.
    pub workspace_bytes: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct GemmLaunch {
    pub kernel: &'static str,
    pub global_size: usize,
    pub local_size: usize,
}

impl Multiplier {
    /// The kernels that serve this shape now, for dense matrices.
    pub fn source(&self, gemm: &Gemm, dtype: DType) -> Result<GemmSource> {
        let (problem, target) = (
            Problem::dense(gemm, dtype, true, &self.gpu.target())?,
            Target { capability: None, subgroup: 1, ..self.gpu.target() },
        );
        let Choice { tiling: tiling @ Tiling::Plain(_), parts, .. } = self.choose(&problem)? else {
            bail!(Unsupported, "this kernel uses tensor cores, which OpenCL C cannot; choose the opencl backend")
        };
        let product = problem.product(parts > 1, false, &target);
        let mut kernels = vec![("gemm", trace(&target, Manner::default(), || product.trace(&tiling)))];
        if parts > 1 {
            let (total, tiling) = problem.total(parts, &target);
            kernels.push(("gemm_total", trace(&target, Manner::default(), || total.trace(&tiling))));
        }
        let symbols = problem.symbols(parts);
        let launch = |(name, Kernel { geometry, .. }): &(&'static str, Kernel)| {
            let global_size = geometry.blocks.evaluate(&symbols) as usize * geometry.threads;
            GemmLaunch { kernel: name, global_size, local_size: geometry.threads }
        };
        let launches: Vec<GemmLaunch> = kernels.iter().map(launch).collect();
        let workspace_bytes = if parts > 1 { problem.partial_bytes().evaluate(&symbols) as usize } else { 0 };

        let (element, sum) = (opencl::type_name(dtype), opencl::type_name(dtype.accumulator()));
        let parameters = format!(
            "global const {element} *restrict a, global const {element} *restrict b, global {element} *restrict c, \
             global {sum} *restrict workspace, {sum} alpha, {sum} beta"
        );
        let function = |(name, kernel): &(&str, Kernel)| {
            opencl::function(kernel, name, &parameters, &opening(kernel, &problem, &symbols))
        };
        let functions: String = kernels.iter().map(function).collect();
        let text = preface(gemm, dtype, &launches, workspace_bytes) + opencl::PRELUDE + &functions;
        Ok(GemmSource { text, launches, workspace_bytes })
    }
}

fn preface(gemm: &Gemm, dtype: DType, launches: &[GemmLaunch], workspace_bytes: usize) -> String {
    let Gemm { m, n, k, batch, order, .. } = gemm;
    let [a, b, c] = [("A", gemm.a), ("B", gemm.b), ("C", gemm.c)]
        .map(|(name, matrix)| name.to_owned() + if matrix.transposed { "'" } else { "" });
    let launch = |GemmLaunch { kernel, global_size, local_size }: &GemmLaunch| {
        format!("//   {kernel}: global size {global_size}, local size {local_size}\n")
    };
    format!(
        "// {c} = alpha {a} {b} + beta {c}, for {batch} dense {order:?} product(s) of {dtype} with m = {m}, n = {n}, k = {k}.\n\
         // C is read even if beta is zero. The workspace needs {workspace_bytes} bytes. Enqueue in order, on one axis:\n{}",
        launches.iter().map(launch).collect::<String>()
    )
}

/// Declares the kernel's own parameters: its sizes as constants, and the rest as those that the caller gives.
fn opening(kernel: &Kernel, problem: &Problem, symbols: &[i64]) -> String {
    let [left, right, _] = problem.gemm.arrange(["a", "b", "c"]);
    let size = |dim: &Dim| match (ALPHA..BETA + 2).find(|&at| *dim == Problem::symbol(at)) {
        None => format!("{}u", dim.evaluate(symbols)),
        Some(at) => {
            let (name, word) = if at < BETA { ("alpha", at - ALPHA) } else { ("beta", at - BETA) };
            if problem.class.dtype == DType::F64 {
                format!("(uint)(as_ulong({name}) >> {})", 32 * word)
            } else {
                format!("as_uint({name})")
            }
        }
    };
    let line = |(number, parameter): (usize, &Parameter)| {
        let value = match parameter {
            Parameter::Size(dim) => &size(dim),
            Parameter::Operand(LEFT) => left,
            Parameter::Operand(RIGHT) => right,
            Parameter::Operand(ADDEND) => "c",
            Parameter::Operand(PARTIAL_SUMS) => "workspace",
            _ => unreachable!("a product in place has no other parameter"),
        };
        format!("{} = {value};\n", opencl::declaration(kernel, number))
    };
    kernel.parameters.iter().enumerate().map(line).collect()
}
