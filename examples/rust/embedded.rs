//! Carries its model inside, and so runs with no files.

use corten::{Model, Options, Tensor};

static MODEL: &[u8] = corten::include_model!("../shapes/model.onnx");
const LABELS: &str = include_str!("../shapes/labels.txt");
const SIDE: usize = 48;

fn main() -> corten::Result<()> {
    let model = Model::from_bytes(MODEL, &Options::default())?;
    let is_inked = |at: usize| (at / SIDE % SIDE).abs_diff(24).pow(2) + (at % SIDE).abs_diff(24).pow(2) < 16 * 16;
    let pixels = (0..3 * SIDE * SIDE).map(|at| if is_inked(at) { 0f32 } else { 1.0 }).collect();
    let results = model.run([("image", Tensor::new(&[1, 3, SIDE, SIDE], pixels)?)])?;

    let scores = results["logits"].values::<f32>()?;
    if let Some((_, label)) = scores.iter().zip(LABELS.lines()).max_by(|a, b| a.0.total_cmp(b.0)) {
        println!("{label}");
    }
    Ok(())
}
