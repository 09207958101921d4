//! Sees inside a model: where its time goes, where its results go wrong, and how well it classifies.
//!
//! Each tool returns a report, which prints itself for people through `Display` and for programs through `Serialize`.
//! The options are those of the `corten` command, and messages call them by its flags.

#![forbid(unsafe_code)]

pub mod accuracy;
pub mod classes;
pub mod compare;
pub mod doctor;
pub mod inputs;
pub mod inspect;
mod limits;
pub mod npy;
mod probes;
pub mod profile;
pub mod steps;
pub mod text;
pub mod text_file;
