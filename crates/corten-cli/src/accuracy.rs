//! `corten accuracy`

use std::path::PathBuf;

use clap::Args;
use corten::Result;
use corten_tools::accuracy::{Accuracy, AccuracyArgs, accuracy};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::open::ModelArgs;

/// Measure a classifier's top-1 and top-5 accuracy on a folder of pictures
#[derive(Args)]
#[command(after_help = "A folder's class is found by its name among --labels, or else by its number. If there are as \
many folders as the model has classes, their alphabetical order serves, as in torchvision.

Examples:
  corten accuracy model.tflite photos --labels classes.txt
  corten accuracy model.onnx imagenet/val --normalize imagenet --crop 0.875 --limit 1000
  corten accuracy model.onnx images --list val.txt --normalize signed --offset 1")]
pub(crate) struct Command {
    #[command(flatten)]
    model: ModelArgs,

    /// The pictures, in one folder for each class unless there is a --list
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    #[command(flatten)]
    args: AccuracyArgs,
}

impl Command {
    pub fn execute(&self) -> Result<Accuracy> {
        let model = self.model.load()?;
        let style =
            ProgressStyle::with_template("{wide_bar} {pos} of {len}, {eta} left").expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        accuracy(&model, &self.folder, &self.args, &mut |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
            Ok(())
        })
    }
}
