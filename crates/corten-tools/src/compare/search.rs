//! Finds the first layer at which two runs of a model part.

use corten::{Layer, Model, Outputs, Result};
use corten_ir::Graph;

use super::{Checked, Judge};
use crate::inputs::Input;

/// About how many bytes of layers each side holds at once.
const BATCH_BYTES: usize = 512 << 20;
/// Each costs a plan. Halving would settle sixteen million layers in so many.
const MOST_PROBES: usize = 24;

pub(super) struct Search<'a> {
    /// The one in doubt, and the one that is trusted.
    sides: [&'a Model; 2],
    inputs: &'a [Input],
    judge: &'a Judge,
    pub progress: &'a mut dyn FnMut(&str) -> Result<()>,
    /// The layers that both have: sizes read from data may send them down different branches.
    layers: Vec<&'a Layer>,
    /// The trusted side's latest layers, which are slow to come by.
    trusted: Option<Outputs>,
}

impl<'a> Search<'a> {
    pub fn new(
        sides: [&'a Model; 2],
        inputs: &'a [Input],
        judge: &'a Judge,
        progress: &'a mut dyn FnMut(&str) -> Result<()>,
    ) -> Self {
        Self { sides, inputs, judge, progress, layers: Vec::new(), trusted: None }
    }

    fn run(&self, side: usize, layers: &[&Layer]) -> Result<Outputs> {
        self.sides[side].fork().run_to(layers.iter().map(|layer| &layer.name), self.inputs.iter().map(Input::named))
    }

    /// Checks the layers in order, up to the batch that holds the first wrong one or else `to_the_end`.
    ///
    /// Every layer is then a result, so nothing is fused across layers.
    pub fn scan(&mut self, to_the_end: bool) -> Result<Vec<Checked>> {
        let others = self.sides[1].fork().layers(self.inputs.iter().map(Input::named))?;
        let names = std::collections::HashSet::<_>::from_iter(others.iter().map(|layer| &layer.name));
        self.layers = self.judge.layers.iter().filter(|layer| names.contains(&layer.name)).collect();
        let mut checked: Vec<Checked> = Vec::new();
        while checked.len() < self.layers.len() && (to_the_end || checked.iter().all(|layer| layer.passed)) {
            let (rest, bytes) =
                (&self.layers[checked.len()..], |it: &Layer| it.shape.iter().product::<usize>() * it.dtype.size());
            let before = rest.iter().scan(0, |sum, layer| Some(std::mem::replace(sum, *sum + bytes(layer))));
            let batch = &rest[..before.take_while(|&before| before < BATCH_BYTES).count()];
            let (first, count) = (checked.len() + 1, self.layers.len());
            (self.progress)(&format!("checking layers {first} to {} of {count}", checked.len() + batch.len()))?;
            self.trusted = None;
            let trusted = self.run(1, batch)?;
            checked.extend(self.judge.check_all(&self.run(0, batch)?, &trusted));
            self.trusted = Some(trusted);
        }
        Ok(checked)
    }

    /// After a scan that found nothing: cuts the model off at one layer at a time, which leaves all before it fused.
    pub fn bisect(&mut self, graph: &Graph) -> Result<Option<Checked>> {
        let (mut suspects, mut culprit) = (self.layers.clone(), None);
        for _ in 0..MOST_PROBES {
            let Some(&layer) = suspects.get(suspects.len() / 2) else { break };
            (self.progress)(&format!("narrowing down {} fused layers", suspects.len()))?;
            let kept = self.trusted.as_ref().and_then(|trusted| trusted.get(&layer.name)).cloned();
            let trusted = kept.map_or_else(|| self.run(1, &[layer]).map(|results| results[0].clone()), Ok)?;
            let checked = self.judge.check(&layer.name, &self.run(0, &[layer])?[0], Some(&trusted));
            // A right layer clears all that it needs. A wrong one clears all that it does not.
            let needed = graph.needed_by([layer.value]);
            suspects.retain(|other| other.value != layer.value && needed[other.value.index()] != checked.passed);
            if !checked.passed {
                culprit = Some(checked);
            }
        }
        Ok(culprit)
    }
}
