//! Checks a call's tensors against what the model declares.

use corten_ir::{Extent, Port, Result, Tensor, bail, ensure};

/// The given tensors in the order of `ports`.
pub(crate) fn arrange<S: AsRef<str>>(
    ports: &[Port],
    given: impl IntoIterator<Item = (S, Tensor)>,
) -> Result<Vec<Tensor>> {
    let mut slots: Vec<Option<Tensor>> = vec![None; ports.len()];
    for (position, (name, tensor)) in given.into_iter().enumerate() {
        let name = name.as_ref();
        // Callers mostly keep the declared order, and a decoder has dozens of inputs.
        let in_order = ports.get(position).is_some_and(|port| port.name == name).then_some(position);
        let Some(index) = in_order.or_else(|| ports.iter().position(|port| port.name == name)) else {
            bail!(Input, "the model has no input {name:?}; it takes {}", list(ports.iter()));
        };
        let (port, dtype, shape) = (&ports[index], tensor.dtype(), tensor.shape());
        ensure!(fits(port, &tensor), Input, "input {name:?}: expected {port}, got {dtype} {shape:?}");
        ensure!(slots[index].replace(tensor).is_none(), Input, "input {name:?} is given twice");
    }
    let missing = || ports.iter().zip(&slots).filter(|(_, slot)| slot.is_none()).map(|(port, _)| port);
    ensure!(missing().next().is_none(), Input, "missing input: {}", list(missing()));
    Ok(slots.into_iter().flatten().collect())
}

fn fits(port: &Port, tensor: &Tensor) -> bool {
    let allows = |(extent, size): (&Extent, &usize)| !matches!(extent, Extent::Fixed(fixed) if fixed != size);
    let shape_fits =
        |shape: &Vec<Extent>| shape.len() == tensor.shape().len() && shape.iter().zip(tensor.shape()).all(allows);
    port.dtype == tensor.dtype() && port.shape.as_ref().is_none_or(shape_fits)
}

fn list<'a>(ports: impl Iterator<Item = &'a Port>) -> String {
    let entries: Vec<String> = ports.map(|port| format!("{:?} ({port})", port.name)).collect();
    if entries.is_empty() { "none".to_owned() } else { entries.join(", ") }
}
