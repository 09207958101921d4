//! Decodes pictures on several threads, and runs them through a model in batches.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use corten::{Error, Extent, Model, Outputs, Port, Result, Tensor};
use corten_ir::{bail, ensure, error};

use super::AccuracyArgs;
use crate::inputs::{Picture, PictureArgs};

const USUAL_BATCH: usize = 16;

pub(super) struct Batcher<'a> {
    model: &'a Model,
    scores: Option<&'a str>,
    options: PictureArgs,
    /// The model's input, for one picture.
    port: Port,
    pub size: usize,
    /// The model takes no smaller batch, so a short one is filled up.
    is_fixed: bool,
    /// Nobody asked for this size.
    is_guessed: bool,
    /// How the first picture was prepared.
    pub preparation: Option<String>,
}

impl<'a> Batcher<'a> {
    pub fn new(model: &'a Model, args: &'a AccuracyArgs) -> Result<Self> {
        let needed = Vec::from_iter(model.inputs().iter().filter(|port| !port.is_optional));
        let [port] = needed[..] else {
            bail!(Input, "a classifier takes one input, and this model takes {}", needed.len())
        };
        let options = args.picture.as_stated_by(model, port);
        let layout = options.layout_of(port).map_err(|error| within(error, port))?;
        let fixed = if layout.axes().starts_with('n') { layout.fixed(port, 'n') } else { Some(1) };
        let mut port = port.clone();
        if let Some(shape) = port.shape.as_mut().filter(|_| layout.axes().starts_with('n')) {
            shape[0] = Extent::Fixed(1);
        }
        let size = fixed.or(args.batch.map(NonZeroUsize::get)).unwrap_or(USUAL_BATCH);
        ensure!(size > 0, Input, "the model's input holds no picture");
        Ok(Self {
            model,
            scores: args.scores.as_deref(),
            options,
            port,
            size,
            is_fixed: fixed.is_some(),
            is_guessed: fixed.is_none() && args.batch.is_none(),
            preparation: None,
        })
    }

    /// Gives `each` the number of every picture, with its scores or why it cannot be read.
    pub fn run(&mut self, paths: &[&Path], mut each: impl FnMut(usize, Result<&[f64]>) -> Result<()>) -> Result<()> {
        let workers = thread::available_parallelism().map_or(1, usize::from).min(paths.len());
        let (options, port, ahead) =
            (&self.options.clone(), &self.port.clone(), self.size.min(256).div_ceil(workers) + 4);
        thread::scope(|scope| {
            // Workers take the pictures in turn, so that the batches are the same in every run.
            let start = |worker: usize| {
                let (sender, receiver) = mpsc::sync_channel(ahead);
                let prepare = |path: &&Path| Picture::open(path).map(|picture| options.fit(&picture, port));
                scope.spawn(move || {
                    paths[worker..].iter().step_by(workers).map(prepare).all(|it| sender.send(it).is_ok())
                });
                receiver
            };
            let (queues, mut batch) = (Vec::from_iter((0..workers).map(start)), Vec::<(usize, Tensor)>::new());
            for (number, queue) in (0..paths.len()).zip(queues.iter().cycle()) {
                let lost = |_| error!(Input, "decoding stopped at {}", paths[number].display());
                let (tensor, preparation) = match queue.recv().map_err(lost)? {
                    Ok(fitted) => fitted.map_err(|error| within(error, &self.model.inputs()[0]))?,
                    Err(problem) => {
                        each(number, Err(problem))?;
                        continue;
                    }
                };
                self.preparation.get_or_insert(preparation);
                // An input with open sides takes each picture at its own size.
                if batch.len() >= self.size || batch.first().is_some_and(|(_, first)| first.shape() != tensor.shape()) {
                    self.classify(&std::mem::take(&mut batch), &mut each)?;
                }
                batch.push((number, tensor));
            }
            self.classify(&batch, &mut each)
        })
    }

    fn classify(
        &mut self,
        batch: &[(usize, Tensor)],
        each: &mut impl FnMut(usize, Result<&[f64]>) -> Result<()>,
    ) -> Result<()> {
        match self.scores_of(batch) {
            // Exporters often call the batch open, and then reshape to a batch of one.
            Err(_) if self.is_guessed && batch.len() > 1 => {
                self.size = 1;
                batch.chunks(1).try_for_each(|one| self.classify(one, each))
            }
            rows => batch.iter().zip(rows?).try_for_each(|((number, _), row)| each(*number, Ok(&row))),
        }
    }

    fn scores_of(&self, batch: &[(usize, Tensor)]) -> Result<Vec<Vec<f64>>> {
        let Some((_, first)) = batch.first() else { return Ok(Vec::new()) };
        let (rows, mut shape) = (if self.is_fixed { self.size } else { batch.len() }, first.shape().to_vec());
        shape[0] *= rows;
        let input = Tensor::filled(first.dtype(), &shape, |bytes| {
            let slots = bytes.chunks_exact_mut(first.bytes().len()).zip(batch.iter().cycle());
            slots.for_each(|(slot, (_, picture))| slot.copy_from_slice(picture.bytes()));
            Ok(())
        })?;
        let outputs = self.model.run([(&self.port.name, input)])?;
        let scores = self.scores_in(&outputs, rows)?.to_floats();
        Ok(scores.chunks_exact(scores.len() / rows).map(<[f64]>::to_vec).collect())
    }

    fn scores_in<'b>(&self, outputs: &'b Outputs, rows: usize) -> Result<&'b Tensor> {
        let is_named = |&(name, _): &(&str, &Tensor)| self.scores.is_none_or(|wanted| wanted == name);
        let has_rows =
            |(_, scores): &(&str, &Tensor)| crate::classes::count(scores).is_some_and(|it| it * rows == scores.len());
        let all =
            || Vec::from_iter(outputs.iter().map(|(name, tensor)| format!("{name:?} {:?}", tensor.shape()))).join(", ");
        match Vec::from_iter(outputs.iter().filter(is_named).filter(has_rows))[..] {
            [(_, scores)] => Ok(scores),
            [] if self.scores.is_some() => {
                bail!(Input, "--scores must name a row of scores for each picture, of {}", all())
            }
            [] => bail!(Input, "no output is a row of scores for each picture: the model gives {}", all()),
            _ => bail!(Input, "say with --scores which output to judge: the model gives {}", all()),
        }
    }
}

fn within(error: Error, port: &Port) -> Error {
    error.within(format_args!("input {:?} ({port})", port.name))
}
