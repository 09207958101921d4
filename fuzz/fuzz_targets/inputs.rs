//! All that users give besides a model. The first byte says which kind of input the rest is.

#![cfg_attr(fuzzing, no_main)]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use corten::chess::{Evaluator, Position};
use corten::{DType, Extent, Model, Port, Result};
use corten_formats::lc0;
use corten_ir::{Graph, Source, Value, ensure, error};
use corten_tools::accuracy::{AccuracyArgs, accuracy};
use corten_tools::classes::Labels;
use corten_tools::inputs::{FileArgs, SizeArgs};
use tempfile::TempDir;

/// Takes any input, and gives a row of zeros for each entry of the batch.
struct Zeros {
    inputs: [Port; 1],
    outputs: Vec<Port>,
    width: usize,
    input_format: u8,
}

impl Source for Zeros {
    fn format(&self) -> &'static str {
        lc0::FORMAT
    }

    fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    fn metadata(&self) -> Vec<(String, String)> {
        vec![(lc0::INPUT_FORMAT.into(), self.input_format.to_string())]
    }

    fn operators(&self) -> Vec<(String, usize)> {
        Vec::new()
    }

    fn lower(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let shape = [graph.shape(inputs[0])[0].clone(), self.width.into()];
        Ok(vec![graph.full(DType::F32, &shape, 0.0)?; self.outputs.len()])
    }
}

fn model(dtype: DType, sizes: &[usize], outputs: &[&str], width: usize, input_format: u8) -> Result<Model> {
    let shape = [Extent::Named("n".into())].into_iter().chain(sizes.iter().copied().map(Extent::Fixed));
    let inputs = [Port::new("x", dtype, Some(shape.collect()))];
    let outputs = outputs.iter().map(|&name| Port::new(name, DType::F32, None)).collect();
    let options = corten_fuzz::options().with_backends(["reference"]);
    Model::from_source(Box::new(Zeros { inputs, outputs, width, input_format }), &options)
}

fn classifier(dtype: DType) -> Result<Model> {
    model(dtype, &[3, 2, 2], &["y"], 3, 0)
}

/// A file with these bytes, beside the picture `a.png`.
fn file(bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
        let folder = TempDir::new().expect("there is a folder for temporary files");
        let picture = include_bytes!("../../examples/shapes/star.png");
        fs::write(folder.path().join("a.png"), picture).map(|()| folder).expect("the folder is new")
    });
    let path = FOLDER.path().join("input.txt");
    fs::write(&path, bytes).map(|()| path).expect("the folder is ours")
}

fn position(text: &str, input_format: u8) -> Result<()> {
    let position: Position = text.parse()?;
    position.to_string().parse::<Position>().expect("a position's own FEN is read again");
    let network = model(DType::F32, &[lc0::PLANES, 8, 8], &["policy", "value"], lc0::MOVES, input_format)?;
    Evaluator::new(network)?.evaluate(&[position]).map(drop)
}

fn list(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.contains(&b'/') && !bytes.contains(&b'\\'), Input, "it might name a file outside the folder");
    let list = file(bytes);
    let args = AccuracyArgs { list: Some(list.clone()), ..AccuracyArgs::default() };
    accuracy(&classifier(DType::F32)?, list.with_file_name(""), &args, &mut |_, _| Ok(())).map(drop)
}

fn shape(text: &str) -> Result<()> {
    let shapes = vec![text.parse().map_err(|cause| error!(Input, "{cause}"))?];
    SizeArgs { shapes, seed: 0 }.narrow(classifier(DType::F32)?.inputs()).map(drop)
}

fn read(kind: u8, bytes: &[u8]) -> Result<()> {
    let text = &*String::from_utf8_lossy(bytes);
    let tensors = |dtype| FileArgs::new([file(bytes)]).read(&classifier(dtype)?, &SizeArgs::default()).map(drop);
    match kind {
        1..=5 => position(text, kind),
        b'f' => tensors(DType::F32),
        b'b' => tensors(DType::U8),
        b'l' => Labels::read(file(bytes))?.fitted(3).map(drop),
        b'p' => list(bytes),
        b's' => shape(text),
        _ => corten_gpu::gemm::check_results(text),
    }
}

corten_fuzz::target!(|bytes| bytes.split_first().map(|(&kind, rest)| read(kind, rest)));
