//! The types of `include/corten_plugin.h`, which says what they mean.

use std::ffi::{c_char, c_void};

pub const VERSION: u32 = 1;
pub const MESSAGE_SIZE: usize = 512;
pub const ENTRY: &str = "corten_plugin_table";

pub type Entry = unsafe extern "C" fn(host_version: u32) -> *const Table;
/// A pointer of the plug-in's own.
pub type Opaque = *mut c_void;

#[repr(C)]
pub struct Operand {
    pub dtype: *const c_char,
    pub rank: usize,
    pub shape: *const usize,
    pub strides: *const isize,
    pub data: *mut c_void,
    pub is_constant: bool,
}

#[repr(C)]
pub struct Attribute {
    pub name: *const c_char,
    pub count: usize,
    pub values: *const f64,
}

#[repr(C)]
pub struct Operation {
    pub kind: *const c_char,
    pub input_count: usize,
    pub inputs: *const Operand,
    pub result: Operand,
    pub attribute_count: usize,
    pub attributes: *const Attribute,
    pub is_fixed: bool,
}

pub type Supports = unsafe extern "C" fn(Opaque, *const Operation) -> bool;
pub type Run = unsafe extern "C" fn(Opaque, Opaque, *const Operation, *mut c_char) -> bool;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub version: u32,
    pub name: *const c_char,
    pub open: Option<unsafe extern "C" fn(usize, *mut Opaque, *mut c_char) -> bool>,
    pub close: Option<unsafe extern "C" fn(Opaque)>,
    pub supports: Option<Supports>,
    pub prepare: Option<unsafe extern "C" fn(Opaque, *const Operation, *mut Opaque, *mut c_char) -> bool>,
    pub release: Option<unsafe extern "C" fn(Opaque, Opaque)>,
    pub run: Option<Run>,
}
