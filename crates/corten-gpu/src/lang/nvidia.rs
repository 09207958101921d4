//! The operations that only PTX prints: warps, tensor cores, asynchronous copies and clusters.

use corten_ir::{Binary, DType, Dim, evaluate_shape};

use super::tracer::{emit, with};
use super::{Array, Operation, Parameter, Statement, Val, Var, index};
use crate::print::ptx::{self, Spelled};

pub const WARP: usize = 32;

/// Emits `text` with each `$` replaced by the next of `operands`.
fn instruction(text: &str, operands: &[Val]) {
    let operands: Vec<Val> = operands.iter().map(|operand| operand.settled()).collect();
    let mut spellings = operands.iter().map(|&operand| Spelled(operand).to_string());
    let filled = text.split('$').map(|piece| piece.to_owned() + &spellings.next().unwrap_or_default()).collect();
    emit(Statement::Ptx(filled, operands.iter().filter_map(|operand| operand.register).collect()));
}

/// A vector of `count` operands, for [`instruction`].
fn list(count: usize) -> String {
    format!("{{{}}}", vec!["$"; count].join(", "))
}

/// The `N` registers that an instruction writes, which are its first operands.
fn results<const N: usize>(dtype: DType, text: &str, operands: &[Val]) -> [Val; N] {
    let written = [(); N].map(|()| Val::from(with(|tracer| tracer.register(dtype, 0))));
    instruction(text, &[&written, operands].concat());
    written
}

fn in_place(variables: &[Var]) -> Vec<Val> {
    variables.iter().map(|variable| variable.0.into()).collect()
}

/// Rounds floats to `half`, two to a word. Those that were loaded as `half` are not converted at all.
pub fn words(half: DType, values: &[Val]) -> Vec<Val> {
    let loaded = |value: Val| value.made_by(Operation::Cast).map(|from| from[0]).filter(|from| from.dtype == half);
    let joined = |low, high| Some(Val::compute(Operation::Join, DType::U32, &[loaded(low)?, loaded(high)?]));
    let multiplied = |low: Val, high: Val| {
        let [low, high] = [low, high].map(|value| value.made_by(Operation::Binary(Binary::Mul)));
        let (low, high) = low.zip(high).filter(|_| half == DType::F16)?;
        let factors = [joined(low[0], high[0])?, joined(low[1], high[1])?];
        Some(Val::compute(Operation::Ptx("mul.rn.f16x2"), DType::U32, &factors))
    };
    let convert = if half == DType::F16 { "cvt.rn.f16x2.f32" } else { "cvt.rn.bf16x2.f32" };
    let word = |&[low, high]: &[Val; 2]| {
        let unconverted = joined(low, high).or_else(|| multiplied(low, high));
        unconverted.unwrap_or_else(|| Val::compute(Operation::Ptx(convert), DType::U32, &[high, low]))
    };
    values.as_chunks().0.iter().map(word).collect()
}

pub fn sync_warp() {
    instruction("bar.warp.sync -1;", &[]);
}

/// The warp's number in its block, in a form that the assembler knows to be the same in all lanes.
pub fn warp() -> Val {
    results::<1>(DType::U32, "shfl.sync.idx.b32 $, $, 0, 31, -1;", &[super::thread() / WARP])[0]
}

/// True in one lane of the warp, in a form that tells the assembler so.
pub fn elect() -> Val {
    results::<1>(DType::Bool, "elect.sync _|$, -1;", &[])[0]
}

/// Where an element of shared memory lies.
pub fn shared_address(array: Array, element: Val) -> Val {
    Val::compute(Operation::Ptx(ptx::SHARED_START), DType::U32, &[]) + element * array.dtype.size() + array.place
}

pub fn global_address(array: Array, element: Val) -> Val {
    let text = format!("mad.wide.u32 $, $, {}, %a{};", array.dtype.size(), array.place);
    results::<1>(DType::U64, &text, &[element])[0]
}

/// Adds a 16 × 16 by 16 × 8 product to `sums`.
pub fn mma(half: DType, sums: &[Var], a: [Val; 4], b: [Val; 2]) {
    let (kind, sums) = (ptx::type_name(half), in_place(sums));
    let text = format!("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {0}, {0}, {1}, {0};", list(4), list(2));
    instruction(&text, &[&sums[..], &a, &b, &sums].concat());
}

/// Four 8 × 8 matrices of halves. Each lane gives the address of one row.
pub fn load_matrices(row: Val, transposed: bool) -> [Val; 4] {
    let order = if transposed { ".trans" } else { "" };
    let text = format!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {}, [$+{}];", list(4), row.bits as i32);
    results(DType::U32, &text, &[row.base()])
}

/// Starts to copy 16 bytes to shared memory, or to zero them unless `guard` holds.
pub fn copy_async(to: Val, from: Val, guard: Val) {
    instruction("cp.async.cg.shared.global [$], [$], 16, $;", &[to, from, guard.select(index(16), 0)]);
}

pub fn commit_copies() {
    instruction("cp.async.commit_group;", &[]);
}

/// Waits until no more than the `pending` latest groups of this thread's copies are under way.
pub fn await_copies(pending: usize) {
    instruction(&format!("cp.async.wait_group {pending};"), &[]);
}

/// How the copy engine cuts boxes of 64 halves by `rows` out of a tensor. Axes are listed innermost first.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorMap<N> {
    pub operand: usize,
    pub offset: N,
    pub shape: Vec<N>,
    /// In elements, for all axes but the innermost.
    pub strides: Vec<N>,
    pub rows: usize,
    /// If a box's rows are the positions of a window: for each spatial axis, how far the first and last position lie
    /// from the image's first and last pixel, and the step between positions.
    pub window: Vec<(i32, i32, u32)>,
}

impl TensorMap<Dim> {
    pub fn evaluate(&self, symbols: &[i64]) -> TensorMap<usize> {
        let [shape, strides] = [&self.shape, &self.strides].map(|dims| evaluate_shape(dims, symbols));
        let (offset, window) = (self.offset.evaluate(symbols) as usize, self.window.clone());
        TensorMap { operand: self.operand, offset, shape, strides, rows: self.rows, window }
    }

    /// The address of the descriptor.
    pub fn address(&self) -> Val {
        let number = with(|tracer| tracer.parameter(Parameter::TensorMap(self.clone())));
        results::<1>(DType::U64, &format!("mov.u64 $, %a{number};"), &[])[0]
    }
}

pub fn prefetch_map(address: Val) {
    instruction("prefetch.tensormap [$];", &[address]);
}

/// The address of a barrier in shared memory. A phase of it ends when enough threads and all expected bytes arrive.
#[derive(Clone, Copy)]
pub struct Barrier(pub Val);

impl Barrier {
    pub fn init(self, arrivals: usize) {
        instruction(&format!("mbarrier.init.shared::cta.b64 [$], {arrivals};"), &[self.0]);
    }

    /// Makes initialised barriers visible to the copy engine and the cluster.
    pub fn publish() {
        instruction("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;", &[]);
    }

    /// `guard` depends on the lane, or is false.
    pub fn arrive(self, guard: Val) {
        if guard != Val::FALSE {
            instruction("@$ mbarrier.arrive.shared::cta.b64 _, [$];", &[guard, self.0]);
        }
    }

    /// As [`arrive`](Self::arrive), at this barrier's twin in block `rank`.
    pub fn arrive_in(self, rank: Val, guard: Val) {
        if guard != Val::FALSE {
            instruction("@$ mbarrier.arrive.shared::cluster.b64 _, [$];", &[guard, in_block(self.0, rank)]);
        }
    }

    pub fn arrive_expecting(self, bytes: usize) {
        instruction(&format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$], {bytes};"), &[self.0]);
    }

    /// Waits for the end of the phase with this parity. A new barrier counts as having just ended an odd one.
    pub fn wait(self, parity: Val) {
        self.acquire(parity, "cta");
    }

    /// Waits for the first phase, and for what other blocks [sent](Self::send) in it.
    pub fn receive(self) {
        self.acquire(index(0), "cluster");
    }

    fn acquire(self, parity: Val, scope: &str) {
        let attempt = format!("mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 %q, [$], $;");
        instruction(&format!("{{\nagain:\n{attempt}\n@!%q bra again;\n}}"), &[self.0, parity]);
    }

    /// Copies a box of a tensor to shared memory. `taps` are the offsets within a window, if the map has one.
    ///
    /// The same place in each of the cluster's first so many `blocks` gets a copy, which counts at this barrier's twin.
    pub fn load_box(self, to: Val, map: Val, corner: &[Val], taps: &[Val], blocks: usize) {
        let copy = format!("cp.async.bulk.tensor.{}d.shared::cluster.global", corner.len());
        let rest = completion(&format!("[$], [$, {}], [$]", list(corner.len())), blocks);
        let operands = [&[to, map], corner, &[self.0]].concat();
        if taps.is_empty() {
            return instruction(&format!("{copy}.{rest};"), &operands);
        }
        let names: Vec<String> = (0..taps.len()).map(|axis| format!("%h{axis}")).collect();
        names.iter().zip(taps).for_each(|(name, &tap)| instruction(&format!("cvt.u16.u32 {name}, $;"), &[tap]));
        instruction(&format!("{copy}.im2col.{rest}, {{{}}};", names.join(", ")), &operands);
    }

    /// As [`load_box`](Self::load_box), for consecutive bytes.
    pub fn load_bytes(self, to: Val, from: Val, bytes: usize, blocks: usize) {
        let rest = completion(&format!("[$], [$], {bytes}, [$]"), blocks);
        instruction(&format!("cp.async.bulk.shared::cluster.global.{rest};"), &[to, from, self.0]);
    }

    /// Writes four floats to `address` in block `rank`, counting their bytes at this barrier's twin there.
    pub fn send(self, rank: Val, address: Val, values: &[Val]) {
        let store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32";
        let operands = [&[in_block(address.base(), rank)], values, &[in_block(self.0, rank)]].concat();
        instruction(&format!("{store} [$+{}], {}, [$];", address.bits, list(4)), &operands);
    }
}

/// The end of a bulk copy's instruction.
fn completion(operands: &str, blocks: usize) -> String {
    match blocks {
        1 => format!("mbarrier::complete_tx::bytes {operands}"),
        _ => format!("mbarrier::complete_tx::bytes.multicast::cluster {operands}, {}", (1 << blocks) - 1),
    }
}

fn in_block(address: Val, rank: Val) -> Val {
    Val::compute(Operation::Ptx("mapa.shared::cluster.u32"), DType::U32, &[address, rank])
}

pub fn sync_cluster() {
    instruction("barrier.cluster.arrive;\nbarrier.cluster.wait;", &[]);
}

/// The address of an operand of [`wgmma`] in shared memory: lines of 64 halves, with the 128-byte swizzle.
#[derive(Clone, Copy)]
pub enum Tile {
    /// Each line runs along the depth.
    Deep(Val),
    /// Each line is one step in depth. Further rows or columns lie in further panels of 64 lines.
    Flat(Val),
}

impl Tile {
    /// Its descriptor, and whether the instruction must transpose it.
    fn describe(self) -> (Val, usize) {
        /// The upper word: eight lines take 1024 bytes, and the swizzle is the first.
        const SWIZZLED: usize = (1024 / 16) | (1 << 30);
        let (address, panel_step, transposes) = match self {
            Self::Deep(address) => (address, 1, 0),
            Self::Flat(address) => (address, 8192 / 16, 1),
        };
        let start = ((address.base() & 0x3ffff) >> 4) + address.bits as usize / 16 + (panel_step << 16);
        (results::<1>(DType::U64, "mov.b64 $, {$, $};", &[start, index(SWIZZLED)])[0], transposes)
    }
}

/// The 64 × 16 left operand of [`wgmma`].
pub enum Left {
    At(Tile),
    /// Each warp's rows, as [`mma`] takes them.
    Held([Val; 4]),
}

/// Starts to multiply 64 rows by as many columns as `sums` holds, 16 deep, and to add the product if `accumulate`.
pub fn wgmma(half: DType, sums: &[Var], left: Left, right: Tile, accumulate: Val) {
    let (left, left_text, left_order) = match left {
        Left::At(tile) => {
            let (descriptor, order) = tile.describe();
            (vec![descriptor], "$".to_owned(), format!("{order}, "))
        }
        Left::Held(words) => (words.to_vec(), list(4), String::new()),
    };
    let (right, right_order) = right.describe();
    let (kind, columns) = (ptx::type_name(half), 2 * sums.len());
    let operands = format!("{}, {left_text}, $, $, 1, 1, {left_order}{right_order}", list(sums.len()));
    let text = format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {operands};");
    instruction(&text, &[&in_place(sums)[..], &left, &[right, accumulate]].concat());
}

/// Lets [`wgmma`] see what this thread has written to shared memory.
pub fn publish_to_wgmma() {
    instruction("fence.proxy.async.shared::cta;", &[]);
}

/// Runs the [`wgmma`]s that `issue` starts as one group.
pub fn wgmma_group(issue: impl FnOnce()) {
    instruction("wgmma.fence.sync.aligned;", &[]);
    issue();
    instruction("wgmma.commit_group.sync.aligned;", &[]);
}

/// Waits until no more than the `pending` latest groups are under way.
pub fn await_wgmma(pending: usize) {
    instruction(&format!("wgmma.wait_group.sync.aligned {pending};"), &[]);
}
