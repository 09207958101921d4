//! Finds out what this machine can run models on, by trying each backend.

use std::fmt;

use corten::{DType, Options, Result};
use corten_ir::ensure;
use serde::Serialize;

use crate::compare::Difference;
use crate::limits::peak_gflops;
use crate::probes::Probe;
use crate::text::{printable, quantity, table};

/// Each family of GPU backend, and what it needs.
const ADVICE: [(&str, &str); 3] = [
    (
        "cuda",
        "For an NVIDIA card, install NVIDIA's driver, version 530 or newer; the CUDA toolkit and cuDNN are not needed.\n\
         In a container, pass the card in, as with `docker run --gpus all`. Check CUDA_VISIBLE_DEVICES if it is set.",
    ),
    (
        "opencl",
        "Install the OpenCL loader and your GPU's driver. On Debian and Ubuntu these are ocl-icd-libopencl1 and one of\n\
         intel-opencl-icd (Intel), mesa-opencl-icd (AMD, Mali) or nvidia-opencl-icd; pocl-opencl-icd uses the CPU.",
    ),
    (
        "wgpu",
        "Install your GPU's driver for Vulkan, Metal or DirectX 12. On Debian and Ubuntu these are libvulkan1 and\n\
         mesa-vulkan-drivers, or NVIDIA's driver. A container for NVIDIA's needs NVIDIA_DRIVER_CAPABILITIES=all.",
    ),
];

const LEFT_OUT: &str = "This build of Corten was made without it: use one with the default Cargo features.";

#[derive(Serialize)]
pub struct Diagnosis {
    pub version: &'static str,
    pub system: String,
    /// How many a model uses by default, if that can be told.
    pub threads: Option<usize>,
    /// Those that the process may use, after its affinity and its container's quota.
    pub logical_cores: usize,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    /// As `--backend` takes it.
    pub backend: String,
    pub status: Status,
    pub device: Option<String>,
    /// Of a large `float32` matmul.
    pub gflops: Option<f64>,
    pub problem: Option<String>,
    pub advice: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It ran a few layers, and its results were the reference's.
    Works,
    /// It is there, but it failed or its results were wrong.
    Broken,
    Missing,
}

/// Tries every instruction set and GPU.
pub fn doctor() -> Result<Diagnosis> {
    let options = Options::default();
    let expected = Probe::layers()?.run(&options.clone().with_backends(["reference"]).open_backends()?)?;
    let others = corten::backends().into_iter().filter(|name| !matches!(name.as_str(), "cpu" | "reference"));
    let present = Vec::from_iter(corten::instruction_sets().iter().map(|set| format!("cpu:{set}")).chain(others));
    let is_absent = |&&(family, _): &&(&str, &str)| !present.iter().any(|name| name == family);
    let absent = ADVICE.iter().filter(is_absent).map(|&(family, advice)| {
        (family, Some(if corten::gpu_families().contains(&family) { advice } else { LEFT_OUT }))
    });

    let check = |(name, advice): (&str, Option<&'static str>)| {
        let mut device = None;
        let mut trial = || {
            let backends = options.clone().with_backends([name]).open_backends()?;
            device = backends[0].device();
            let error = Difference::of(&Probe::layers()?.run(&backends[..1])?, &expected).relative;
            ensure!(error < 1e-4, Backend, "its results are wrong by {error:.1e} of their size");
            peak_gflops(&backends[0], DType::F32)
        };
        let (status, gflops, problem) = match trial() {
            Ok(gflops) => (Status::Works, Some(gflops), None),
            Err(error) => (advice.map_or(Status::Broken, |_| Status::Missing), None, Some(error.to_string())),
        };
        let problem = problem.map(|text| text.trim_start_matches(&format!("backend {name:?}: ")).to_owned());
        Check { backend: name.to_owned(), status, device, gflops, problem, advice }
    };
    Ok(Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        system: format!("{} {}", std::env::consts::ARCH, std::env::consts::OS),
        threads: options.thread_count().ok(),
        logical_cores: std::thread::available_parallelism().map_or(1, usize::from),
        checks: present.iter().map(|name| (name.as_str(), None)).chain(absent).map(check).collect(),
    })
}

impl Diagnosis {
    /// Whether everything that is there works.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.status != Status::Broken)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { version, system, threads, logical_cores, checks } = self;
        writeln!(f, "Corten {version} on {system}")?;
        let threads = threads.map_or_else(|| "unknown".to_owned(), |threads| threads.to_string());
        writeln!(
            f,
            "Threads: {threads} by default, of {logical_cores} usable (--threads and CORTEN_THREADS change it)"
        )?;
        writeln!(f, "Backends, each tried against the reference; `cpu` is the first of its kind")?;
        let row = |Check { backend, status, device, gflops, problem, .. }: &Check| {
            let status = match status {
                Status::Works => "works",
                Status::Broken => "BROKEN",
                Status::Missing => "missing",
            };
            let rate = gflops.map(|gflops| quantity(gflops * 1e9, "FLOP/s"));
            let notes = Vec::from_iter([&rate, device, problem].into_iter().flatten().map(String::as_str));
            [backend.clone(), status.to_owned(), notes.join("; ")]
        };
        table(f, checks.iter().map(row))?;
        for (backend, advice) in checks.iter().filter_map(|check| Some((&check.backend, check.advice?))) {
            writeln!(f, "To use {}", printable(backend))?;
            advice.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        Ok(())
    }
}
