//! An Lc0 network, packed or not.

#![cfg_attr(fuzzing, no_main)]

corten_fuzz::target!(|bytes| corten_fuzz::load_and_run(bytes, &corten_fuzz::no_neighbours));
