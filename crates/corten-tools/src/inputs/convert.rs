//! Gives numbers an input's type, where that loses no more than a float's last digits.

use corten::{DType, Port, Quantization, Result, Scalar, Tensor};
use corten_ir::{bail, ensure};

/// `numbers` as a tensor for `port`. With a `quantization`, they are the real values that its integers stand for.
pub(super) fn convert(
    mut numbers: impl Iterator<Item = Scalar>,
    shape: &[usize],
    port: &Port,
    quantization: Option<Quantization>,
) -> Result<Tensor> {
    let dtype = port.dtype;
    Tensor::filled(dtype, shape, |bytes| {
        (0..bytes.len() / dtype.size()).zip(&mut numbers).try_for_each(|(position, number)| {
            let stored = match quantization {
                Some(quantization) if !number.float().is_nan() => quantize(number.float(), quantization, dtype),
                _ => checked(number, port).map_err(|error| error.within(format_args!("element {position}")))?,
            };
            stored.store(dtype, bytes, position);
            Ok(())
        })
    })
}

pub(super) fn quantize(real: f64, Quantization { scale, zero_point }: Quantization, dtype: DType) -> Scalar {
    let (least, most) = dtype.range().into_inner();
    Scalar::Int((((real / scale.0).round() + zero_point as f64) as i128).clamp(least, most))
}

fn checked(number: Scalar, port: &Port) -> Result<Scalar> {
    let (dtype, value) = (port.dtype, number.float());
    if dtype.is_float() {
        let overflows = value.is_finite() && value.abs() > dtype.largest() && !number.cast(dtype).float().is_finite();
        ensure!(!overflows, Input, "{value:e} is too large for {dtype}");
        return Ok(number);
    }
    match (value.fract() == 0.0 && dtype.range().contains(&number.int()), port.quantization) {
        (true, _) => Ok(Scalar::Int(number.int())),
        (false, Some(_)) => bail!(Input, "{dtype} cannot hold {value}; if these are real values, add --quantize"),
        (false, None) => bail!(Input, "{dtype} cannot hold {value}"),
    }
}
