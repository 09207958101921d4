//! A card that is not there. It writes out PTX, for reading or for NVIDIA's assembler to check.

use std::fs;
use std::sync::Arc;

use corten_ir::{Fingerprint, Result, bail, error};

use super::{Device, Launch, Place, Resource, Sequence};
use crate::lang::Kernel;
use crate::print::ptx;
use crate::target::Target;

struct Offline {
    target: Target,
}

pub fn open(capability: usize) -> Result<Arc<dyn Device>> {
    let kibibytes = match capability {
        90 | 100 => 227,
        80..1000 => 99,
        50..80 => 48,
        _ => bail!(Backend, "it needs a compute capability of 50 or more, as in ptx:90"),
    };
    Ok(Arc::new(Offline { target: Target::nvidia(capability as u32, 132, kibibytes << 10) }))
}

impl Device for Offline {
    fn target(&self) -> &Target {
        &self.target
    }

    fn identity(&self) -> &str {
        "PTX"
    }

    fn print(&self, kernel: &Kernel) -> String {
        ptx::print(kernel, &self.target)
    }

    fn compile(&self, source: &str, kernel: &Kernel) -> Result<(Resource, Vec<u8>)> {
        Ok((self.load(&[], source, kernel)?, Vec::new()))
    }

    fn load(&self, _: &[u8], source: &str, _: &Kernel) -> Result<Resource> {
        let folder = crate::disk::root().unwrap_or_default().join("ptx");
        let path = folder.join(format!("{}.ptx", Fingerprint::of(&source)));
        let written = fs::create_dir_all(&folder).and_then(|()| fs::write(&path, source));
        written.map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))?;
        Ok(Arc::new(()))
    }

    fn allocate(&self, _: usize) -> Result<Resource> {
        Ok(Arc::new(()))
    }

    fn write(&self, _: &Place, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &Place, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn sequence(self: Arc<Self>, _: Vec<Launch>) -> Result<Box<dyn Sequence>> {
        bail!(Backend, "the ptx backend only writes kernels; use cuda to run them")
    }
}
