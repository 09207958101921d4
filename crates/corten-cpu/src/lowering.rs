//! Turns a graph into steps: decides where each value is stored, and asks the kernels to compute them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use corten_compile::{Tally, Uses, Work};
use corten_host::{Depth, with_stack};
use corten_ir::{Buffer, DType, Dim, Graph, Layout, Op, Result, Value};

use crate::Shared;
use crate::axes::Split;
use crate::kernels::{self, Kernel};
use crate::pages::Pages;
use crate::placement;
use crate::pool::Team;
use crate::program::{CpuProgram, Operand, Step, Storage, Store};
use crate::ptr::Ptr;
use crate::simd::Simd;

/// Gives a layout the axes that a kernel works with, or refuses it. It must accept the dense layout.
pub(crate) trait Fit: Fn(&Layout) -> Option<Layout> {}

impl<F: Fn(&Layout) -> Option<Layout>> Fit for F {}

pub(crate) struct Lowering<'a, S> {
    pub simd: S,
    pub graph: &'a Graph,
    pub uses: Uses,
    pub shared: &'a Arc<Shared>,
    stores: Vec<Store>,
    steps: Vec<Step>,
    /// The store that holds each value, dense, or will.
    homes: HashMap<Value, usize>,
    /// Where values lie inside concatenations, and which of those places are written.
    places: HashMap<Value, Operand>,
    claimed: HashSet<Operand>,
    /// The values that steps have computed.
    done: HashSet<Value>,
    tally: Tally<'a>,
    /// The value for whose sake steps are being added.
    goal: Option<Value>,
}

impl<'a, S: Simd> Lowering<'a, S> {
    pub fn new(simd: S, graph: &'a Graph, shared: &'a Arc<Shared>) -> Self {
        let (homes, places, claimed, done) = Default::default();
        Self {
            simd,
            graph,
            uses: Uses::of(graph),
            shared,
            stores: Vec::new(),
            steps: Vec::new(),
            homes,
            places,
            claimed,
            done,
            tally: Tally::new(graph, None),
            goal: None,
        }
    }

    pub fn finish(mut self) -> Result<CpuProgram> {
        let graph = self.graph;
        for value in graph.values() {
            let computes = !graph[value].is_constant && !matches!(graph[value].op, Op::Input(_) | Op::View(_));
            // A value that its one user may fuse is left until that user asks for it, if it does.
            if computes && self.uses.is_needed(value) && !kernels::may_fuse_into_user(&self, value) {
                corten_host::tick()?;
                self.compute(value)?;
            }
        }
        for (number, &output) in graph.outputs.iter().enumerate() {
            self.goal = Some(output);
            let source = self.operand(output)?;
            let store = &self.stores[source.store];
            let whole = source.layout == Layout::dense(graph.shape(output)) && store.count == graph.count(output);
            let store =
                if whole && matches!(store.storage, Storage::Arena) { source.store } else { self.copy(source).store };
            self.stores[store].storage = Storage::Output(number);
        }
        let outputs = graph.outputs.iter().map(|&output| graph[output].ty.clone()).collect();
        let steps = kernels::link(self.steps, &mut self.stores, graph.call_symbols(), self.shared.threads);
        Ok(CpuProgram::new(self.stores, steps, outputs, self.shared.clone()))
    }

    /// Adds the steps that compute `value`, unless that has been done.
    pub fn compute(&mut self, value: Value) -> Result<()> {
        let outer = self.goal.replace(value);
        let outcome =
            if self.is_done(value) { Ok(()) } else { with_stack(Depth::Level, || kernels::lower(self, value)) };
        self.goal = outer;
        outcome
    }

    pub fn is_done(&self, value: Value) -> bool {
        self.done.contains(&value)
    }

    /// Where `value` can be read, through any strides.
    pub fn operand(&mut self, value: Value) -> Result<Operand> {
        let (root, layout) = self.graph.viewed(value);
        if root != value
            && !self.places.contains_key(&root)
            && !self.homes.contains_key(&root)
            && !self.graph[root].is_constant
            && let Some(layout) = placement::reordered(self.graph, &self.uses, root)
        {
            let (source, store) = (self.operand(root)?, self.temporary(self.graph.dtype(root), &layout.shape).store);
            kernels::copy(self, source, Operand { store, layout: layout.clone() });
            self.places.insert(root, Operand { store, layout });
        }
        let inside = |place: &Operand| {
            Some(Operand { store: place.store, layout: place.layout.compose(&layout, &self.graph.guards)? })
        };
        self.places.get(&root).and_then(inside).map_or_else(|| self.dense_operand(value), Ok)
    }

    /// Where `value` can be read through exactly the layout that the graph gives it.
    pub fn dense_operand(&mut self, value: Value) -> Result<Operand> {
        let (root, layout) = self.graph.viewed(value);
        Ok(Operand { store: self.stored(root)?, layout })
    }

    /// Where `value` can be read in a layout that `fit` accepts. If need be, it is copied first.
    pub fn operand_fitting(&mut self, value: Value, fit: impl Fit) -> Result<Operand> {
        let mut operand = self.operand(value)?;
        if fit(&operand.layout).is_none() {
            operand = Operand { store: self.stored(value)?, layout: Layout::dense(&operand.layout.shape) };
        }
        Ok(operand.fitted(fit))
    }

    /// The store that holds `value` densely.
    pub fn stored(&mut self, value: Value) -> Result<usize> {
        let node = &self.graph[value];
        if let Some(&store) = self.homes.get(&value).filter(|_| self.is_done(value)) {
            return Ok(store);
        }
        let store = match node.op {
            _ if node.is_constant => {
                let pages = self.shared.weights.get_or_prepare(node.fingerprint, || self.copy_constant(value))?;
                self.new_store(Storage::Weight(pages), node.ty.dtype, &node.ty.shape)
            }
            Op::Input(number) => self.new_store(Storage::Input(number), node.ty.dtype, &node.ty.shape),
            Op::View(_) => self.operand(value).map(|source| self.copy(source).store)?,
            _ => {
                self.compute(value)?;
                match self.places.get(&value) {
                    Some(place) => self.copy(place.clone()).store,
                    None => self.homes[&value],
                }
            }
        };
        self.homes.insert(value, store);
        self.done.insert(value);
        Ok(store)
    }

    fn copy_constant(&self, value: Value) -> Result<Pages> {
        let tensor = self.fold(value)?;
        let pages = self.shared.slab.take(tensor.bytes().len())?;
        let pieces = Split::at_most(pages.len(), Buffer::ALIGNMENT, 1 << 20);
        Team::gather(self.shared.threads).share(pieces.parts, pages.len(), &|tasks| {
            for piece in tasks.map(|task| pieces.part(task)) {
                pages.populate(piece.start, piece.len());
                // SAFETY: the pages are new and as long as the tensor, and each task has its own piece.
                unsafe {
                    pages.start::<u8>().add(piece.start).copy_from(Ptr::of(&tensor.bytes()[piece.clone()]), piece.len())
                };
                tensor.release_bytes(piece);
            }
        });
        tensor.release();
        Ok(pages)
    }

    fn copy(&mut self, source: Operand) -> Operand {
        let target = self.temporary(self.dtype(&source), &source.layout.shape);
        kernels::copy(self, source, target.clone());
        target
    }

    /// Where a step should write `value`: its place in a concatenation, if it has one that `fit` accepts.
    pub fn target(&mut self, value: Value, fit: impl Fit) -> Operand {
        self.done.insert(value);
        self.tally.stores(value);
        self.settle(value, &fit).fitted(fit)
    }

    /// Where a concatenation or padding lies, which its inputs may ask before it is lowered itself.
    pub fn room(&mut self, whole: Value) -> Operand {
        // A loop may nest thousands, each in the next. Going inward from the last keeps the recursion shallow.
        let is_open = |value: &Value| !self.places.contains_key(value) && !self.homes.contains_key(value);
        let holder = |&part: &Value| Some(placement::holder(self.graph, &self.uses, part)?.0).filter(is_open);
        let outer = Vec::from_iter(std::iter::successors(Some(whole).filter(is_open), holder).skip(1));
        outer.into_iter().rev().for_each(|value| drop(self.settle(value, |layout| Some(layout.clone()))));
        self.settle(whole, |layout| Some(layout.clone()))
    }

    fn settle(&mut self, value: Value, fit: impl Fit) -> Operand {
        let (graph, ty) = (self.graph, &self.graph[value].ty);
        if let Some(place) = self.places.get(&value) {
            return place.clone();
        }
        if let Some((whole, number)) =
            placement::holder(graph, &self.uses, value).filter(|_| !self.homes.contains_key(&value))
        {
            let Operand { store, layout } = with_stack(Depth::Level, || self.room(whole));
            let place = Operand { store, layout: placement::slot(graph, whole, &layout, number, &ty.shape) };
            if fit(&place.layout).is_some() && self.claim(&place) {
                self.places.insert(value, place.clone());
                return place;
            }
        }
        let store = self.homes.get(&value).copied().unwrap_or_else(|| self.temporary(ty.dtype, &ty.shape).store);
        self.homes.insert(value, store);
        Operand { store, layout: Layout::dense(&ty.shape) }
    }

    /// Whether the caller is the first to fill this part of a concatenation.
    pub fn claim(&mut self, slot: &Operand) -> bool {
        self.claimed.insert(slot.clone())
    }

    pub fn mark_done(&mut self, value: Value) {
        self.done.insert(value);
        self.tally.skip(value);
    }

    pub fn temporary(&mut self, dtype: DType, shape: &[Dim]) -> Operand {
        Operand { store: self.new_store(Storage::Arena, dtype, shape), layout: Layout::dense(shape) }
    }

    /// A dense constant that a kernel has prepared for itself.
    pub fn weight(&mut self, pages: Arc<Pages>, dtype: DType, shape: &[Dim]) -> Operand {
        Operand { store: self.new_store(Storage::Weight(pages), dtype, shape), layout: Layout::dense(shape) }
    }

    /// A scalar that is not in the graph, repeated to fill `shape`.
    pub fn repeated(&mut self, dtype: DType, scalar: corten_ir::Scalar, shape: &[Dim]) -> Result<Operand> {
        let pages = self.shared.weights.get_or_prepare((dtype, scalar), || {
            let (pages, mut bytes) = (self.shared.slab.take(dtype.size())?, [0; 8]);
            scalar.store(dtype, &mut bytes, 0);
            // SAFETY: the pages are new, and one element long.
            unsafe { pages.start().copy_from(Ptr::of(&bytes), dtype.size()) };
            Ok(pages)
        })?;
        let layout = Layout::new(shape.to_vec(), vec![Dim::ZERO; shape.len()], Dim::ZERO);
        Ok(Operand { store: self.new_store(Storage::Weight(pages), dtype, &[]), layout })
    }

    fn new_store(&mut self, storage: Storage, dtype: DType, shape: &[Dim]) -> usize {
        self.stores.push(Store { storage, dtype, count: shape.iter().product() });
        self.stores.len() - 1
    }

    pub fn dtype(&self, operand: &Operand) -> DType {
        self.stores[operand.store].dtype
    }

    /// Adds a step that computes `value`. The first operand is its result.
    pub fn emit(&mut self, value: Option<Value>, operands: Vec<Operand>, kernel: impl Kernel) {
        let origin = value.and_then(|value| self.graph[value].origin.clone());
        let work = match (value, kernel.weight_bytes()) {
            (None, _) => {
                let bytes = operands[0].layout.shape.iter().product::<Dim>() * self.dtype(&operands[0]).size();
                Work::copy(bytes, self.goal.and_then(|goal| self.graph[goal].origin.clone()))
            }
            (_, Some(bytes)) => self.tally.step(value).with_weight_bytes(bytes),
            (_, None) => self.tally.step(value),
        };
        self.steps.push(Step { kernel: Box::new(kernel), operands, origin, work });
    }
}
