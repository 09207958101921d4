//! The external delegate. It calls TFLite only through the context's own pointers, as LiteRT exports no functions.
//!
//! TFLite owns the structs that it passes, so each is declared only as far as the last field that is used.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use corten::Result;
use corten_formats::tflite::live::LiveNode;

use super::interpreter::{self, Declaration, List, RawQuantization, RawSparsity, Status, Storage, allocation, check};
use super::kernel::Handle;
use super::settings::Settings;
use super::{ALLOWS_DYNAMIC_TENSORS, Interpreter, NAME, selection};
use crate::ffi::{Array, Count, Text, Unused, c_string, guarded, log, release};

/// `TfLiteContext`
#[repr(C)]
struct RawContext {
    _tensor_count: usize,
    get_plan: unsafe extern "C" fn(Context, *mut List<i32>) -> Status,
    tensors: *mut Tensor,
    _subgraph: Unused,
    resize_tensor: unsafe extern "C" fn(Context, *mut Tensor, List<i32>) -> Status,
    report_error: unsafe extern "C" fn(Context, *const c_char, ...),
    _add_tensors: Unused,
    get_node: unsafe extern "C" fn(Context, c_int, *mut *const Node, *mut *const NodeRegistration) -> Status,
    replace_nodes: unsafe extern "C" fn(Context, Registration, List<i32>, *const Delegate) -> Status,
    threads: c_int,
}

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Context(*mut RawContext);

/// `TfLiteTensor`, whole, as the context holds an array of them.
#[repr(C)]
struct Tensor {
    type_code: c_int,
    data: *mut c_void,
    sizes: List<i32>,
    _old_quantization: [u32; 2],
    allocation: c_int,
    len: usize,
    _file: Unused,
    name: Text,
    _delegate: Unused,
    _buffer_handle: c_int,
    _is_stale: bool,
    is_variable: bool,
    quantization: RawQuantization,
    sparsity: *const RawSparsity,
    signature: List<i32>,
}

/// `TfLiteNode`
#[repr(C)]
struct Node {
    inputs: List<i32>,
    outputs: List<i32>,
    _intermediates_and_temporaries: [Unused; 2],
    kernel: *mut Handle,
    params: *const u8,
    custom_options: *const u8,
    custom_len: c_int,
}

/// Another node's `TfLiteRegistration`
#[repr(C)]
struct NodeRegistration {
    _functions: [Unused; 5],
    code: i32,
    custom_name: Text,
}

/// The delegate's own, whole
#[repr(C)]
struct Registration {
    init: extern "C" fn(Context, &Params, usize) -> Box<Handle>,
    free: extern "C" fn(Context, Option<Box<Handle>>),
    prepare: extern "C" fn(Context, &Node) -> Status,
    invoke: extern "C" fn(Context, &Node) -> Status,
    profiling_string: Unused,
    code: i32,
    custom_name: *const c_char,
    version: c_int,
    external_and_async: [Unused; 2],
    in_place: u64,
}

/// `TfLiteDelegateParams`
#[repr(C)]
struct Params<'a> {
    delegate: &'a Delegate,
    nodes: List<i32>,
    _inputs: List<i32>,
    outputs: List<i32>,
}

/// `TfLiteDelegate`, whole
#[repr(C)]
struct Delegate {
    settings: Box<Settings>,
    prepare: extern "C" fn(Context, &Delegate) -> Status,
    buffer_functions: [Unused; 3],
    flags: i64,
    opaque_builder: Unused,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Tensor>() == 112 && size_of::<Registration>() == 88 && size_of::<Delegate>() == 56);

impl Context {
    /// TFLite changes the context inside its own functions, so this must not be kept across a call of one.
    fn raw(&self) -> &RawContext {
        // SAFETY: only TFLite makes a `Context`, for the length of a call.
        unsafe { &*self.0 }
    }

    fn place(&self, tensor: i32) -> *mut Tensor {
        self.raw().tensors.wrapping_offset(tensor as isize)
    }

    fn tensor(&self, tensor: i32) -> &Tensor {
        // SAFETY: the index is from one of TFLite's nodes, and it has checked those.
        unsafe { &*self.place(tensor) }
    }
}

impl Interpreter for Context {
    fn plan(&self) -> Result<Vec<i32>> {
        let mut plan = List::EMPTY;
        // SAFETY: the context's own function, with a place for its result.
        check(unsafe { (self.raw().get_plan)(*self, &mut plan) }, "list its nodes")?;
        Ok(plan.get().to_vec())
    }

    fn node(&self, index: i32) -> Result<LiveNode<'_>> {
        let (mut node, mut registration) = (ptr::null(), ptr::null());
        // SAFETY: as for `plan`. Once it has succeeded, both pointers are valid.
        unsafe {
            check((self.raw().get_node)(*self, index, &mut node, &mut registration), "find a node")?;
            let (node, NodeRegistration { code, custom_name, .. }) = (&*node, &*registration);
            let (edges, custom) = ([node.inputs.get(), node.outputs.get()], (node.custom_options, node.custom_len));
            Ok(interpreter::node((*code, custom_name), edges, node.params, custom))
        }
    }

    fn storage(&self, tensor: i32) -> Storage {
        let &Tensor { sizes, data, len, allocation, .. } = self.tensor(tensor);
        Storage { sizes: sizes.get().to_vec(), data, len, allocation }
    }

    fn declaration(&self, tensor: i32) -> Declaration<'_> {
        let tensor = self.tensor(tensor);
        Declaration {
            name: tensor.name.optional().unwrap_or_default().into_owned(),
            type_code: tensor.type_code,
            signature: tensor.signature.get().to_vec(),
            quantization: tensor.quantization,
            // SAFETY: it is null, or lives as long as its tensor.
            sparsity: unsafe { tensor.sparsity.as_ref() },
            is_variable: tensor.is_variable,
        }
    }

    fn resize(&self, tensor: i32, sizes: List<i32>) -> Status {
        // SAFETY: the context's own function, on its own tensor.
        unsafe { (self.raw().resize_tensor)(*self, self.place(tensor), sizes) }
    }

    fn make_dynamic(&self, tensor: i32) {
        // SAFETY: as for `tensor`; and a node decides how its own outputs are allocated.
        let tensor = unsafe { &mut *self.place(tensor) };
        if ![allocation::DYNAMIC, allocation::PRECOMPUTED].contains(&tensor.allocation) {
            tensor.data = ptr::null_mut();
        }
        tensor.allocation = allocation::DYNAMIC;
    }

    fn report(&self, message: &CStr) {
        // SAFETY: the format takes one string.
        unsafe { (self.raw().report_error)(*self, c"%s".as_ptr(), message.as_ptr()) }
    }
}

extern "C" fn init(context: Context, params: &Params, _len: usize) -> Box<Handle> {
    let mut options = params.delegate.settings.options.clone();
    // Python's interpreter says 1 when it was told nothing, so that gives way to the environment. C's says -1.
    let fewest = if std::env::var_os("CORTEN_THREADS").is_some_and(|text| !text.is_empty()) { 2 } else { 1 };
    let chosen = usize::try_from(context.raw().threads).ok().filter(|&threads| threads >= fewest);
    options.threads = options.threads.or(chosen);
    Handle::new(&context, params.nodes.get(), params.outputs.get(), options)
}

extern "C" fn free(_context: Context, kernel: Option<Box<Handle>>) {
    release(kernel);
}

extern "C" fn prepare(context: Context, node: &Node) -> Status {
    // SAFETY: this is what `init` returned, and an interpreter makes one call at a time.
    unsafe { &mut *node.kernel }.prepare(&context)
}

extern "C" fn invoke(context: Context, node: &Node) -> Status {
    // SAFETY: as for `prepare`.
    unsafe { &mut *node.kernel }.invoke(&context)
}

extern "C" fn take_nodes(context: Context, delegate: &Delegate) -> Status {
    let registration = Registration {
        init,
        free,
        prepare,
        invoke,
        profiling_string: ptr::null(),
        code: 0,
        custom_name: NAME.as_ptr(),
        version: 1,
        external_and_async: [ptr::null(); 2],
        in_place: 0,
    };
    context.attempt(|| {
        // SAFETY: the context's own function, which copies the registration and the list.
        let replace = |nodes| unsafe { (context.raw().replace_nodes)(context, registration, nodes, delegate) };
        check(List::lend(&selection::select(&context, &delegate.settings)?, replace), "replace its nodes")
    })
}

#[unsafe(no_mangle)]
extern "C" fn tflite_plugin_create_delegate(
    keys: Array<Text>,
    values: Array<Text>,
    count: Count,
    report: Option<extern "C" fn(*const c_char)>,
) -> Option<Box<Delegate>> {
    let settings = guarded(|| {
        let count = count.as_int();
        let pairs = keys.get(count)?.iter().zip(values.get(count)?).map(|(key, value)| Ok((key.get()?, value.get()?)));
        Settings::new(pairs.collect::<Result<Vec<_>>>()?)
    });
    let complain = |error: &corten::Error| match report {
        Some(report) => report(c_string(error).as_ptr()),
        None => log(error),
    };
    Some(Box::new(Delegate {
        settings: Box::new(settings.inspect_err(complain).ok()?),
        prepare: take_nodes,
        buffer_functions: [ptr::null(); 3],
        flags: ALLOWS_DYNAMIC_TENSORS,
        opaque_builder: ptr::null(),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn tflite_plugin_destroy_delegate(_delegate: Option<Box<Delegate>>) {}
