//! Holds every kernel, on every instruction set that this machine has, to the reference on random shapes.

mod batches;
mod bfloat16;
mod harness;
mod integers;
mod layers;
mod maps;
mod movement;
mod patterns;
mod products;
mod rounding;
mod series;
