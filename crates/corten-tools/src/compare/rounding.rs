//! Tells a quantised model's rounding from a fault.
//!
//! A sound kernel may round to the neighbouring step, and later layers can magnify that without bound. So here the
//! reference loops compute each layer from the layers that the side in doubt computed before it, and nothing adds up.

use std::collections::HashMap;
use std::sync::Arc;

use corten::{DType, Layer, Model, Outputs, Result, Scalar, Tensor};
use corten_compile::{Plan, Reference, rewrite};
use corten_ir::{Graph, Value};

use super::{Checked, Judge};
use crate::inputs::Input;

/// By how many steps sound kernels may differ, if this type holds quantised numbers.
fn allowed_steps(dtype: DType) -> Option<f64> {
    match dtype {
        DType::U8 | DType::I8 => Some(1.0),
        // LiteRT interpolates its 16-bit functions in tables.
        DType::U16 | DType::I16 => Some(8.0),
        _ => None,
    }
}

/// The mean signed difference, and the most that sound kernels give, as a share of their allowed steps. Elements at either
/// end of the expected range are left out, as clamping hides their errors.
fn bias(actual: &Tensor, expected: &Tensor) -> (f64, f64) {
    // Where every result is a tie, as when 127.5 is taken from pixels, another rule for ties gives half a step.
    const SOUND: f64 = 0.6;
    let wanted = || expected.scalars().map(Scalar::float);
    let ends = [f64::min, f64::max].map(|end| wanted().reduce(end));
    let inner = actual.scalars().zip(wanted()).filter(|&(_, wanted)| !ends.contains(&Some(wanted)));
    let (sum, count) = inner.fold((0.0, 0.0), |(sum, count), (own, wanted)| (sum + own.float() - wanted, count + 1.0));
    let count = f64::max(count, 1.0);
    // Few elements may lean by chance, so three standard errors are added.
    (sum / count, SOUND + 1.5 / count.sqrt())
}

/// Checks the layers and then the outputs of `model`, whose `graph` and `outputs` these are. It gives nothing if that
/// would not explain those outputs.
pub(super) fn check(
    [model, trusted]: [&Model; 2],
    graph: &Graph,
    inputs: &[Input],
    outputs: &Outputs,
    judge: &Judge,
) -> Result<Vec<Checked>> {
    if model.source().is_random() {
        return Ok(Vec::new());
    }
    let named = || inputs.iter().map(Input::named);
    // The trusted side may have the format's own arithmetic, but its graph is no use if it read other sizes from data.
    let other = trusted.fork().graph(named())?;
    let graph = if other.call_symbols() == graph.call_symbols() { &other } else { graph };
    let own_types = HashMap::<_, _>::from_iter(judge.layers.iter().map(|it| (&it.name, (it.dtype, &it.shape))));
    let mut layers = Layer::all(graph);
    layers.retain(|layer| own_types.get(&layer.name) == Some(&(layer.dtype, &layer.shape)));
    // Cut only where it rounds, the model runs on the kernels that it really uses.
    if layers.iter().any(|layer| allowed_steps(layer.dtype).is_some()) {
        layers.retain(|layer| allowed_steps(layer.dtype).is_some());
    }

    let names = layers.iter().map(|layer| &layer.name).chain(model.outputs().iter().map(|port| &port.name));
    let actual = model.fork().run_to(names, named())?;
    let tensors = Vec::from_iter(actual.iter().map(|(_, tensor)| tensor.clone()));
    let (cuts, ends) = tensors.split_at(layers.len());
    // Else the fault may be in a step that fuses several layers.
    let agrees = |((name, whole), cut)| judge.check(name, whole, Some(cut)).passed;
    if ends.len() != outputs.iter().len() || !outputs.iter().zip(ends).all(agrees) {
        return Ok(Vec::new());
    }

    let given = model.inputs().iter().filter_map(|port| inputs.iter().find(|input| input.name == port.name));
    let cuts = Vec::from_iter(layers.iter().map(|layer| layer.value).zip(cuts));
    let expected = compute_from(graph, given.map(|input| input.tensor.clone()).collect(), &cuts)?;
    let check = |((name, actual), expected): ((&str, &Tensor), &Tensor)| {
        let mut checked = judge.check(name, actual, Some(expected));
        let Some(steps) = allowed_steps(actual.dtype()) else { return checked };
        let ((bias, most_bias), largest) = (bias(actual, expected), checked.difference.absolute);
        let leans = bias.abs() > most_bias * steps;
        if leans && largest <= steps {
            checked.difference.worst = Some(format!("its errors lean one way, by {bias:+.2} of a step on average"));
        }
        Checked { passed: largest <= judge.atol || (largest <= steps && !leans), bias: Some(bias), ..checked }
    };
    Ok(actual.iter().zip(&expected).map(check).collect())
}

/// Each of `cuts` and then each output, where every node reads the cuts' given tensors in place of their results. It
/// gives nothing if a size that is read from data then changes.
fn compute_from(graph: &Graph, mut inputs: Vec<Tensor>, cuts: &[(Value, &Tensor)]) -> Result<Vec<Tensor>> {
    let (given, mut computed) = (HashMap::<_, _>::from_iter(cuts.iter().copied()), HashMap::new());
    let mut fed = rewrite(graph, |new, old, copy| {
        let Some(&tensor) = given.get(&old) else { return Ok(copy) };
        computed.insert(old, copy);
        inputs.push(tensor.clone());
        Ok(new.input(inputs.len() - 1, new[copy].ty.clone()))
    })?;
    fed.outputs.splice(..0, cuts.iter().map(|(value, _)| computed[value]));
    let plan = Plan::compile(&fed, inputs.len(), &[Arc::new(Reference::default())])?;
    Ok(plan.run(graph.call_symbols(), &inputs)?.unwrap_or_default())
}
