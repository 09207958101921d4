//! A plan's steps and memory, as the reports show them.

use std::fmt;

use corten::{Account, DType, Model};
use serde::Serialize;

use crate::text::{clipped, quantity, section, some_of};

#[derive(Clone, Serialize)]
pub struct Step {
    pub backend: String,
    pub kernel: String,
    /// The model's own operators that it computes, the weightiest first.
    pub sources: Vec<String>,
    /// Why it does not run on the first backend, if it does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    pub flops: f64,
    /// All that it reads and writes, weights included.
    pub bytes: f64,
    pub weight_bytes: f64,
    /// The backend's position among the model's.
    #[serde(skip)]
    pub(crate) rank: usize,
    /// The type whose peak rate bounds it.
    #[serde(skip)]
    pub(crate) arithmetic: DType,
}

impl Step {
    pub(crate) fn all(model: &Model, accounts: &[Account]) -> Vec<Self> {
        let steps = accounts.iter().flat_map(|account| account.steps.iter().map(move |step| (account, step)));
        let step = |(account, (kernel, cost)): (&Account, &(String, corten::Cost))| {
            let earlier = Vec::from_iter(model.backends()[..account.rank].iter().map(|backend| backend.name()));
            let why = (!earlier.is_empty()).then(|| match cost.heart.filter(|&(name, _)| name != "view") {
                Some((name, dtype)) => format!("{} declined this {name} of {dtype}", earlier.join(" and ")),
                None => "it moves data for a neighbouring step".to_owned(),
            });
            Self {
                backend: account.backend.clone(),
                kernel: kernel.clone(),
                sources: cost.sources.iter().map(|source| source.to_string()).collect(),
                why,
                flops: cost.flops,
                bytes: cost.activation_bytes + cost.weight_bytes,
                weight_bytes: cost.weight_bytes,
                rank: account.rank,
                arithmetic: match cost.heart {
                    Some(("integer product", _)) => DType::I8,
                    Some((_, dtype)) if dtype.is_half() => dtype,
                    _ => DType::F32,
                },
            }
        };
        steps.map(step).collect()
    }

    /// The kernel's name without its sizes and epilogues.
    pub(crate) fn kind(&self) -> String {
        let stages = self.kernel.split(" → ").map(|stage| {
            let stage = stage.split_once(" to ").map_or(stage, |(work, _)| work);
            let words =
                &stage[..stage.find(|letter: char| !letter.is_alphabetic() && letter != ' ').unwrap_or(stage.len())];
            // A convolution's window tells more about its speed than its name does.
            stage.find(']').filter(|_| words.ends_with("conv ")).map_or(words.trim(), |end| &stage[..=end])
        });
        Vec::from_iter(stages).join(" → ")
    }

    pub(crate) fn short_kernel(&self) -> String {
        const MOST: usize = 48;
        let is_long_chain = self.kernel.contains('→') && self.kernel.chars().count() > MOST;
        clipped(&if is_long_chain { self.kind() } else { self.kernel.clone() }, MOST)
    }

    /// The kernel and the sources, short enough for a table.
    pub(crate) fn cells(&self) -> [String; 2] {
        let sources = Vec::from_iter(self.sources.iter().map(|source| clipped(source, 70)));
        let short = sources.iter().scan(0, |len, source| Some(std::mem::replace(len, *len + source.len())));
        [self.short_kernel(), some_of(&sources, short.take_while(|&before| before < 30).count())]
    }
}

/// Where one program keeps its temporary tensors.
#[derive(Clone, Serialize)]
pub struct Arena {
    pub backend: String,
    pub bytes: usize,
    /// The most bytes that are live at once.
    pub lower_bound: usize,
    /// What kernels take beside it.
    pub scratch_bytes: usize,
    #[serde(skip)]
    pub blocks: Vec<Block>,
}

/// A tensor in an arena, and the plan's steps through which it lives.
#[derive(Clone, Serialize)]
pub struct Block {
    pub offset: usize,
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

impl Arena {
    pub(crate) fn all(accounts: &[Account]) -> Vec<Self> {
        let (mut arenas, mut start) = (Vec::new(), 0);
        for account in accounts {
            if let Some(map) = account.memory.as_ref().filter(|map| map.arena.bytes > 0) {
                let blocks = map.blocks.iter().zip(&map.arena.offsets).map(|(block, &offset)| Block {
                    offset,
                    bytes: block.bytes,
                    first: start + block.first,
                    last: start + block.last,
                });
                arenas.push(Self {
                    backend: account.backend.clone(),
                    bytes: map.arena.bytes,
                    lower_bound: map.lower_bound(),
                    scratch_bytes: map.scratch_bytes,
                    blocks: blocks.collect(),
                });
            }
            start += account.steps.len();
        }
        arenas
    }

    /// Shows the largest arena of each backend.
    pub(crate) fn show(f: &mut fmt::Formatter, arenas: &[Self]) -> fmt::Result {
        let mut largest = Vec::from_iter(arenas);
        largest.sort_by_key(|arena| (&arena.backend, usize::MAX - arena.bytes));
        largest.dedup_by_key(|arena| &arena.backend);
        let row = |&&Self { ref backend, bytes, lower_bound, scratch_bytes, .. }: &&Self| {
            let [size, bound, scratch] = [bytes, lower_bound, scratch_bytes].map(|bytes| quantity(bytes as f64, "B"));
            let ratio = bytes as f64 / lower_bound as f64;
            let scratch = if scratch_bytes == 0 { String::new() } else { format!(", and {scratch} of scratch") };
            [backend.clone(), format!("{size}, {ratio:.2}x its lower bound of {bound}{scratch}")]
        };
        section(f, "Arena", largest.iter().map(row))
    }
}
