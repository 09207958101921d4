//! Backends that a C library supplies, through the function table of `include/corten_plugin.h`.

mod abi;
mod library;
mod offer;
mod program;

use std::path::Path;
use std::sync::Arc;

use corten_compile::{Backend, Plan, Program, Reference, WeightCache, extract};
use corten_ir::{Graph, Layout, Op, Result, Tensor, Value};

use crate::library::Library;
use crate::offer::Offer;

pub struct Plugin {
    library: Arc<Library>,
    helper: Arc<dyn Backend>,
    constants: WeightCache,
}

impl Plugin {
    /// Whether a backend's name is meant as a library's path.
    pub fn is_path(name: &str) -> bool {
        name.contains(std::path::is_separator) || [".so", ".dylib", ".dll"].iter().any(|suffix| name.ends_with(suffix))
    }

    /// Loads the library and opens it for one model.
    ///
    /// `helper` is a backend on the host, which folds constants and copies views for it. `taken` are the names that it
    /// may not have.
    pub fn open(path: &Path, threads: usize, helper: Arc<dyn Backend>, taken: &[&str]) -> Result<Self> {
        let library = Library::open(path, threads, taken);
        let library =
            library.map_err(|error| error.within(format_args!("cannot use the plug-in {}", path.display())))?;
        Ok(Self { library: Arc::new(library), helper, constants: WeightCache::default() })
    }

    /// A dense copy of what `layout` reads from the constant `root`, made once for all plans.
    fn constant(&self, graph: &Graph, root: Value, layout: &Layout) -> Result<Arc<Tensor>> {
        self.constants.get_or_prepare((graph[root].fingerprint, layout), || {
            // With the file's tensors as its inputs, the helper computes the piece at full speed and keeps none of it.
            let mut piece = graph.sibling();
            let stored = extract(graph, &[root], |value| matches!(graph[value].op, Op::Constant(_)), &mut piece)?;
            let stored = stored.into_iter().map(|value| graph.fold(value)).collect::<Result<Vec<_>>>()?;
            piece.outputs = vec![piece.view(piece.outputs[0], layout.clone())?];
            let plan = Plan::compile(&piece, stored.len(), &[self.helper.clone(), Arc::new(Reference::default())])?;
            let results = plan.run(graph.call_symbols(), &stored)?.expect("a constant reads no sizes");
            // The result may still be the file's own bytes.
            results[0].duplicate().inspect(|_| stored.iter().for_each(Tensor::release))
        })
    }
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.library.name
    }

    fn supports(&self, graph: &Graph, value: Value) -> bool {
        Offer::of(graph, value).is_some_and(|offer| self.library.supports(&offer, graph.call_symbols()))
    }

    /// The graph is rewritten for the backend that runs all the rest of it.
    fn lacks_halves(&self) -> bool {
        self.helper.lacks_halves()
    }

    fn multiplies_integers(&self) -> bool {
        self.helper.multiplies_integers()
    }

    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>> {
        program::compile(self, graph)
    }
}
