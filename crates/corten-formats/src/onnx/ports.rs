//! What a graph declares about its inputs and outputs.

use corten_ir::{Extent, Port, Result, bail};

use super::{proto, tensors};

pub fn port(info: &proto::ValueInfo) -> Result<Port> {
    let Some(tensor) = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref()) else {
        bail!(Unsupported, "inputs and outputs that are not tensors")
    };
    let shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(extent).collect());
    Ok(Port { name: info.name.clone(), dtype: tensors::dtype(tensor.elem_type.into())?, shape })
}

fn extent(dimension: &proto::Dimension) -> Extent {
    // Some exporters write an open size as -1, or name every open size "?".
    match dimension.value.map(usize::try_from) {
        Some(Ok(size)) => Extent::Fixed(size),
        _ if matches!(dimension.param.as_str(), "" | "?") => Extent::Unknown,
        _ => Extent::Named(dimension.param.clone()),
    }
}
