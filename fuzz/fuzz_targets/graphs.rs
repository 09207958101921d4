//! A graph of primitives, which goes through the rewrites and the kernels.

#![cfg_attr(fuzzing, no_main)]

corten_fuzz::target!(|bytes| corten_fuzz::graphs::check(bytes));
