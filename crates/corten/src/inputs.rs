//! Checks a call's tensors against what the model declares.

use corten_ir::{Extent, Item, Port, Result, Tensor, bail, ensure};

/// The given tensors in the order of `ports`.
pub(crate) fn arrange<S: AsRef<str>>(
    ports: &[Port],
    given: impl IntoIterator<Item = (S, impl Into<Item<Tensor>>)>,
) -> Result<Vec<Item<Tensor>>> {
    let mut slots: Vec<Item<Tensor>> = vec![Item::Absent; ports.len()];
    for (position, (name, item)) in given.into_iter().enumerate() {
        let name = name.as_ref();
        // Callers mostly keep the declared order, and a decoder has dozens of inputs.
        let in_order = ports.get(position).is_some_and(|port| port.name == name).then_some(position);
        let Some(index) = in_order.or_else(|| ports.iter().position(|port| port.name == name)) else {
            bail!(Input, "the model has no input {name:?}; it takes {}", list(ports.iter()));
        };
        let (port, item) = (&ports[index], item.into());
        let is_sequence = matches!(item, Item::Sequence(_));
        ensure!(port.is_sequence || !is_sequence, Input, "input {name:?}: expected {port}, got a sequence");
        for tensor in item.tensors() {
            let (dtype, shape) = (tensor.dtype(), tensor.shape());
            let fits = is_sequence == port.is_sequence && fits(port, tensor);
            ensure!(fits, Input, "input {name:?}: expected {port}, got {dtype} {shape:?}");
        }
        ensure!(matches!(slots[index], Item::Absent), Input, "input {name:?} is given twice");
        slots[index] = item;
    }
    let absent = ports.iter().zip(&slots).filter(|(_, slot)| matches!(slot, Item::Absent));
    let missing = absent.map(|(port, _)| port).filter(|port| !port.is_optional);
    ensure!(missing.clone().next().is_none(), Input, "missing input: {}", list(missing));
    Ok(slots)
}

fn fits(port: &Port, tensor: &Tensor) -> bool {
    port.dtype == tensor.dtype() && allows_shape(port, tensor.shape())
}

pub(crate) fn allows_shape(port: &Port, sizes: &[usize]) -> bool {
    let allows = |(extent, size): (&Extent, &usize)| !matches!(extent, Extent::Fixed(fixed) if fixed != size);
    let shape_fits = |shape: &Vec<Extent>| shape.len() == sizes.len() && shape.iter().zip(sizes).all(allows);
    port.is_sequence || port.shape.as_ref().is_none_or(shape_fits)
}

fn list<'a>(ports: impl Iterator<Item = &'a Port>) -> String {
    const MOST_LISTED: usize = 6;
    let entries: Vec<String> = ports.map(|port| format!("{:?} ({port})", port.name)).collect();
    match entries.len() {
        0 => "none".to_owned(),
        1..=MOST_LISTED => entries.join(", "),
        count => format!("{} and {} more", entries[..MOST_LISTED].join(", "), count - MOST_LISTED),
    }
}
