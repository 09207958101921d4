//! From a file's tables to layers in an order in which they can run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use corten_ir::{Memory, Port, Result, bail, ensure, error, limits};

use super::ops::{self, DEPTHWISE, INPUT, Kind, OUTPUT, SPLITTER};
use super::{Armnn, tensors};
use crate::flatbuffer::{File, Options, Table};
use crate::tflite::distinct;
use crate::tflite::model::Spec;

pub struct Layer {
    pub number: u32,
    pub kind: &'static Kind,
    /// The kind and the name, for people.
    pub origin: Arc<str>,
    pub inputs: Vec<Link>,
    /// Tensors that the layer holds itself. They count as further inputs, which is what newer files make them.
    pub constants: Vec<Spec>,
    pub outputs: Vec<Spec>,
    pub options: Options,
    /// Where each part of a concatenation or a split starts.
    pub origins: Vec<Vec<u32>>,
}

pub struct Link {
    pub layer: u32,
    pub slot: usize,
    /// The reader's own idea of the tensor's shape and scale.
    pub seen_as: Option<Spec>,
}

/// Files have no signature. They start with a table of three lists, of which the two short ones follow at once.
pub fn is_armnn(file: &[u8]) -> bool {
    let has_ports =
        |root: Table| [1, 2].iter().all(|&field| root.extent::<i32>(field).is_ok_and(|ids| !ids.is_empty()));
    matches!(file, [4..=64, 0, 0, 0, ..]) && File::new(file).root().map_or(true, has_ports)
}

pub(super) fn required(table: Table, field: usize) -> Result<Table> {
    table.table(field)?.ok_or_else(|| error!(Model, "the Arm NN file is damaged: a table is missing"))
}

pub fn parse(memory: &Arc<dyn Memory>) -> Result<Armnn> {
    let file = File::new(memory.bytes());
    let (root, mut layers, mut ends, mut lacking) = (file.root()?, BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    let (versions, tables) = (root.table(3)?, root.tables(0)?);
    let scheme = |field| versions.map_or(Ok(0), |versions| versions.number::<u32>(field));
    limits::OPERATORS.check(tables.len())?;
    for any in tables {
        let (code, table) = (any.number::<u8>(0)?, required(any, 1)?);
        let mut base = required(table, 0)?;
        if matches!(code, INPUT | OUTPUT) {
            // The lists of ports name layers in the first files, and binding numbers since.
            let binding = base.number::<u32>(1)?;
            base = required(base, 0)?;
            ends.insert((code, if scheme(0)? == 0 { base.number(0)? } else { binding }), base);
        }
        match ops::find(code) {
            _ if code == OUTPUT => {}
            Some(kind) => {
                let number = base.number(0)?;
                let twin = layers.insert(number, layer(memory, kind, table, base)?);
                ensure!(twin.is_none(), Model, "two layers have the number {number}");
            }
            None => drop(lacking.insert(format!("layer {}", ops::lacking_name(code)))),
        }
    }
    let lacking = Vec::from_iter(lacking);

    let listed = |code: u8, field: usize| {
        let find = |id| ends.get(&(code, id)).copied().ok_or_else(|| error!(Model, "no layer is bound to port {id}"));
        root.numbers::<u32>(field)?.into_iter().map(find).collect::<Result<Vec<Table>>>()
    };
    let (mut sources, mut sinks, mut inputs, mut outputs) = (HashMap::new(), Vec::new(), Vec::new(), Vec::new());
    for base in listed(INPUT, 1)? {
        sources.entry(base.number(0)?).or_insert(inputs.len());
        inputs.push(port(base, &layers, &Link { layer: base.number(0)?, slot: 0, seen_as: None })?);
    }
    for base in listed(OUTPUT, 2)? {
        let link = links(base)?.pop().ok_or_else(|| error!(Model, "an output is connected to nothing"))?;
        if lacking.is_empty() || layers.contains_key(&link.layer) {
            outputs.push(port(base, &layers, &link)?);
        }
        sinks.push(link);
    }
    let [inputs, outputs] = [inputs, outputs].map(|ports| {
        let names = distinct(ports.iter().map(|port| &*port.name));
        ports.iter().zip(names).map(|(port, name)| Port { name, ..port.clone() }).collect()
    });
    let layers = if lacking.is_empty() { ordered(layers)? } else { layers.into_values().collect() };
    Ok(Armnn { layers, lacking, sources, sinks, inputs, outputs, has_old_layout: scheme(1)? == 0 })
}

fn port(base: Table, layers: &BTreeMap<u32, Layer>, link: &Link) -> Result<Port> {
    let name = base.text(1)?;
    let spec = link.seen_as.as_ref().or_else(|| layers.get(&link.layer)?.outputs.get(link.slot));
    let Some(spec) = spec else { bail!(Model, "{name:?} has no tensor") };
    let port = crate::tflite::port(&name, spec);
    Ok(Port { quantization: port.quantization.filter(|_| spec.is_quantized()), ..port })
}

fn links(base: Table) -> Result<Vec<Link>> {
    let link = |slot: Table| {
        // The connection is a pair of 32-bit numbers, stored in place.
        let (pair, info) = (slot.number::<u64>(1)?, slot.table(3)?);
        let seen_as = if slot.number(2)? { info.map(|info| tensors::spec(info, "")).transpose()? } else { None };
        Ok(Link { layer: pair as u32, slot: (pair >> 32) as usize, seen_as })
    };
    base.tables(3)?.into_iter().map(link).collect()
}

fn layer(file: &Arc<dyn Memory>, kind: &'static Kind, table: Table, base: Table) -> Result<Layer> {
    let name = base.text(1)?;
    let descriptor = if kind.fields.is_empty() { None } else { table.table(1)? };
    let held = kind.constants().filter_map(|field| table.table(field).transpose());
    let mut constants: Vec<Spec> = held.map(|table| tensors::constant(file, table?, &name)).collect::<Result<_>>()?;
    // In either layout, depthwise weights have a scale for each output channel: the last axis of the new one.
    if let Some(scales) = constants.first_mut().and_then(|weights| weights.quantization.as_mut())
        && kind.code == DEPTHWISE
    {
        scales.axis = 3;
    }
    let origins = match descriptor.filter(|_| kind.has_origins()) {
        Some(views) if kind.code == SPLITTER => required(views, 0)?.tables(3)?,
        Some(origins) => origins.tables(3)?,
        None => Vec::new(),
    };
    Ok(Layer {
        number: base.number(0)?,
        kind,
        origin: format!("{} {name:?}", kind.name).into(),
        inputs: links(base)?,
        constants,
        outputs: base
            .tables(4)?
            .into_iter()
            .map(|slot| tensors::spec(required(slot, 1)?, &name))
            .collect::<Result<_>>()?,
        options: descriptor.map(|table| Options::of_table(table, kind.fields)).transpose()?.unwrap_or_default(),
        origins: origins.iter().map(|origin| origin.numbers(0)).collect::<Result<_>>()?,
    })
}

/// Puts each layer after those that it reads.
fn ordered(mut waiting: BTreeMap<u32, Layer>) -> Result<Vec<Layer>> {
    // The path holds layers that wait for the next on it, each with how many of its inputs are done.
    let (mut order, mut done, mut path) = (Vec::new(), BTreeSet::new(), Vec::new());
    while let Some((layer, ready)) = path.pop().or_else(|| waiting.pop_first().map(|(_, layer)| (layer, 0))) {
        let Some(missing) = (ready..layer.inputs.len()).find(|&at| !done.contains(&layer.inputs[at].layer)) else {
            done.insert(layer.number);
            order.push(layer);
            continue;
        };
        let source = layer.inputs[missing].layer;
        let Some(source) = waiting.remove(&source) else {
            bail!(Model, "{} reads layer {source}, which is missing or depends on it", layer.origin)
        };
        path.extend([(layer, missing), (source, 0)]);
    }
    Ok(order)
}
