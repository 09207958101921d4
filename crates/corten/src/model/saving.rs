//! Saving a model as a `.corten` file.

use std::io::{self, Write};
use std::path::Path;

use corten_host::Depth;
use corten_ir::{Result, error};

use super::Model;
use crate::planner::Recipe;
use crate::{guest, writing};

impl Model {
    /// Writes one file, whole or not at all, that holds the model, its weights and the graphs made for its calls so far.
    ///
    /// Every later release can [load](Self::load) it. Neither the options nor what a stateful model remembers are saved.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.deliver(|fill| writing::write(path.as_ref(), |file| fill(file)))
    }

    /// What [`save`](Self::save) would write, for [`from_bytes`](Self::from_bytes).
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.deliver(|fill| {
            let mut bytes = Vec::new();
            fill(&mut bytes).map(|()| bytes).map_err(|cause| error!(Io, "{cause}"))
        })
    }

    fn deliver<T>(&self, deliver: impl FnOnce(&dyn Fn(&mut dyn Write) -> io::Result<()>) -> Result<T>) -> Result<T> {
        let whole = self.plans.all().into_iter().filter(|planned| planned.wanted.is_none());
        let calls = whole.map(|planned| (Recipe::of(&self.backends), planned.symbols.clone())).collect();
        guest::enter(&self.budget, Depth::Planning, || self.provenance.save(&*self.source, calls, deliver))
    }
}
