//! What a graph declares about its inputs and outputs.

use std::cell::LazyCell;
use std::collections::HashMap;

use corten_ir::{DType, Extent, Port, Result, bail, limits};
use prost::Message;

use super::{proto, tensors};

pub fn declared(info: &proto::ValueInfo) -> Result<Port> {
    let Some(ty) = &info.ty else { bail!(Model, "the input {:?} has no type", info.name) };
    port(&info.name, ty)
}

/// People add inner values to the outputs by name alone. A type that is stated nowhere is reported as `float32`.
pub fn outputs(graph: &proto::Graph) -> impl Iterator<Item = Result<Port>> {
    let inner = LazyCell::new(|| {
        let all = graph.value_info.iter().filter_map(|bytes| proto::ValueInfo::decode(bytes.clone()).ok());
        all.filter(states_type).map(|info| (info.name.clone(), info)).collect::<HashMap<_, _>>()
    });
    graph.output.iter().map(move |info| {
        match Some(info).filter(|info| states_type(info)).or_else(|| inner.get(&info.name)) {
            Some(stated) => declared(stated),
            None => Ok(Port::new(&info.name, DType::F32, None)),
        }
    })
}

fn states_type(info: &proto::ValueInfo) -> bool {
    info.ty.as_ref().is_some_and(|ty| ty.tensor.as_ref().is_none_or(|tensor| tensor.elem_type != 0))
}

fn port(name: &str, ty: &proto::Type) -> Result<Port> {
    if let Some(tensor) = &ty.tensor {
        limits::RANK.check(tensor.shape.as_ref().map_or(0, |shape| shape.dim.len()))?;
        let shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(extent).collect());
        return Ok(Port::new(name, tensors::dtype(tensor.elem_type.into())?, shape));
    }
    let content = ty.sequence.as_ref().or(ty.optional.as_ref()).and_then(|container| container.element.as_ref());
    match content.map(|content| port(name, content)).transpose()? {
        Some(content) if ty.optional.is_some() => Ok(Port { is_optional: true, ..content }),
        Some(content) if !content.is_sequence => Ok(Port { is_sequence: true, ..content }),
        _ => bail!(Unsupported, "inputs or outputs that are maps, sparse tensors or nested sequences"),
    }
}

fn extent(dimension: &proto::Dimension) -> Extent {
    // Some exporters write an open size as -1, or name every open size "?".
    match dimension.value.map(usize::try_from) {
        Some(Ok(size)) => Extent::Fixed(size),
        _ if matches!(dimension.param.as_str(), "" | "?") => Extent::Unknown,
        _ => Extent::Named(dimension.param.clone()),
    }
}
