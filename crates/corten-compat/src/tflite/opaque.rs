//! The stable delegate, which knows none of TFLite's layouts and calls its C API instead.
//!
//! Those functions are looked up when a delegate is made, so that the library loads where they are missing.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use corten::Result;
use corten_formats::tflite::live::LiveNode;
use corten_ir::error;

use super::interpreter::{self, Declaration, List, RawQuantization, Status, Storage, check, elements};
use super::kernel::Handle;
use super::settings::Settings;
use super::{ALLOWS_DYNAMIC_TENSORS, Interpreter, NAME, selection};
use crate::ffi::{Text, guarded, log, release};

type Opaque = *mut c_void;

#[repr(transparent)]
#[derive(Clone, Copy)]
struct Context(Opaque);

/// Declares TFLite's functions, each under a short name.
macro_rules! functions {
    ($($field:ident = $symbol:literal $signature:ty;)+) => {
        struct Api { $($field: $signature,)+ }

        static API: LazyLock<Result<Api>> = LazyLock::new(|| {
            // SAFETY: each signature is that of TFLite's header.
            Ok(Api { $($field: unsafe { find($symbol) }?,)+ })
        });
    };
}

functions! {
    create_delegate = "TfLiteOpaqueDelegateCreate" unsafe extern "C" fn(&Builder) -> Opaque;
    delegate_data = "TfLiteOpaqueDelegateGetData" unsafe extern "C" fn(Opaque) -> Option<Box<Settings>>;
    delete_delegate = "TfLiteOpaqueDelegateDelete" unsafe extern "C" fn(Opaque);
    // Before TFLite 2.18 it lacks the last argument, which does no harm.
    create_operator = "TfLiteOperatorCreate" unsafe extern "C" fn(c_int, *const c_char, c_int, Opaque) -> Opaque;
    set_init = "TfLiteOperatorSetInit" unsafe extern "C" fn(Opaque, extern "C" fn(Context, &Params, usize) -> Box<Handle>);
    set_free = "TfLiteOperatorSetFree" unsafe extern "C" fn(Opaque, extern "C" fn(Context, Option<Box<Handle>>));
    set_prepare = "TfLiteOperatorSetPrepare" unsafe extern "C" fn(Opaque, extern "C" fn(Context, Opaque) -> Status);
    set_invoke = "TfLiteOperatorSetInvoke" unsafe extern "C" fn(Opaque, extern "C" fn(Context, Opaque) -> Status);
    code = "TfLiteOperatorGetBuiltInCode" unsafe extern "C" fn(Opaque) -> c_int;
    custom_name = "TfLiteOperatorGetCustomName" unsafe extern "C" fn(Opaque) -> Text;
    plan = "TfLiteOpaqueContextGetExecutionPlan" unsafe extern "C" fn(Context, &mut List<i32>) -> Status;
    node = "TfLiteOpaqueContextGetNodeAndRegistration" unsafe extern "C" fn(Context, c_int, &mut Opaque, &mut Opaque) -> Status;
    replace = "TfLiteOpaqueContextReplaceNodeSubsetsWithDelegateKernels" unsafe extern "C" fn(Context, Opaque, List<i32>, Opaque) -> Status;
    tensor = "TfLiteOpaqueContextGetOpaqueTensor" unsafe extern "C" fn(Context, c_int) -> Opaque;
    resize = "TfLiteOpaqueContextResizeTensor" unsafe extern "C" fn(Context, Opaque, List<i32>) -> Status;
    report = "TfLiteOpaqueContextReportError" unsafe extern "C" fn(Context, *const c_char, ...);
    inputs = "TfLiteOpaqueNodeInputs" unsafe extern "C" fn(Opaque, &mut *const c_int, &mut c_int) -> Status;
    outputs = "TfLiteOpaqueNodeOutputs" unsafe extern "C" fn(Opaque, &mut *const c_int, &mut c_int) -> Status;
    params = "TfLiteOpaqueNodeGetBuiltinData" unsafe extern "C" fn(Opaque) -> *const u8;
    custom_options = "TfLiteOpaqueNodeGetCustomInitialData" unsafe extern "C" fn(Opaque, &mut *const u8, &mut c_int) -> Status;
    kernel = "TfLiteOpaqueNodeGetUserData" unsafe extern "C" fn(Opaque) -> *mut Handle;
    name = "TfLiteOpaqueTensorName" unsafe extern "C" fn(Opaque) -> Text;
    type_code = "TfLiteOpaqueTensorType" unsafe extern "C" fn(Opaque) -> c_int;
    rank = "TfLiteOpaqueTensorNumDims" unsafe extern "C" fn(Opaque) -> i32;
    size = "TfLiteOpaqueTensorDim" unsafe extern "C" fn(Opaque, i32) -> i32;
    signature_rank = "TfLiteOpaqueTensorGetNumDimsSignature" unsafe extern "C" fn(Opaque, &mut i32) -> Status;
    signature_size = "TfLiteOpaqueTensorGetDimSignature" unsafe extern "C" fn(Opaque, i32, &mut i32) -> Status;
    data = "TfLiteOpaqueTensorData" unsafe extern "C" fn(Opaque) -> *mut c_void;
    len = "TfLiteOpaqueTensorByteSize" unsafe extern "C" fn(Opaque) -> usize;
    allocation = "TfLiteOpaqueTensorGetAllocationType" unsafe extern "C" fn(Opaque) -> c_int;
    quantization = "TfLiteOpaqueTensorGetQuantization" unsafe extern "C" fn(Opaque) -> RawQuantization;
    is_variable = "TfLiteOpaqueTensorIsVariable" unsafe extern "C" fn(Opaque) -> c_int;
    make_dynamic = "TfLiteOpaqueTensorSetAllocationTypeToDynamic" unsafe extern "C" fn(Opaque);
}

/// # Safety
/// `T` is the function's type.
unsafe fn find<T: Copy>(symbol: &str) -> Result<T> {
    let missing = |_| error!(Backend, "the stable delegate needs {symbol}, which this program does not export");
    #[cfg(unix)]
    let program = libloading::os::unix::Library::this();
    #[cfg(windows)]
    let program = libloading::os::windows::Library::this().map_err(missing)?;
    // SAFETY: the caller's promise. TFLite stays loaded while it can call the delegate.
    unsafe { program.get(symbol) }.map(|function| *function).map_err(missing)
}

fn api() -> &'static Api {
    API.as_ref().expect("a delegate is made only once the functions are found")
}

impl Interpreter for Context {
    fn plan(&self) -> Result<Vec<i32>> {
        let mut plan = List::EMPTY;
        // SAFETY: only TFLite makes a `Context`, for the length of a call.
        check(unsafe { (api().plan)(*self, &mut plan) }, "list its nodes")?;
        Ok(plan.get().to_vec())
    }

    fn node(&self, index: i32) -> Result<LiveNode<'_>> {
        let (api, mut node, mut operator) = (api(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: as for `plan`. Once that call has succeeded, both pointers are valid.
        unsafe {
            check((api.node)(*self, index, &mut node, &mut operator), "find a node")?;
            let edges = [api.inputs, api.outputs].map(|list| {
                let (mut start, mut len) = (ptr::null(), 0);
                list(node, &mut start, &mut len);
                elements(start, len)
            });
            let mut custom = (ptr::null(), 0);
            (api.custom_options)(node, &mut custom.0, &mut custom.1);
            Ok(interpreter::node(
                ((api.code)(operator), &(api.custom_name)(operator)),
                edges,
                (api.params)(node),
                custom,
            ))
        }
    }

    fn storage(&self, tensor: i32) -> Storage {
        let api = api();
        // SAFETY: the index is from one of TFLite's nodes, and each axis is below the rank.
        unsafe {
            let tensor = (api.tensor)(*self, tensor);
            let sizes = (0..(api.rank)(tensor)).map(|axis| (api.size)(tensor, axis)).collect();
            Storage { sizes, data: (api.data)(tensor), len: (api.len)(tensor), allocation: (api.allocation)(tensor) }
        }
    }

    fn declaration(&self, tensor: i32) -> Declaration<'_> {
        let (api, mut rank) = (api(), 0);
        // SAFETY: as for `storage`.
        unsafe {
            let tensor = (api.tensor)(*self, tensor);
            (api.signature_rank)(tensor, &mut rank);
            let mut signature = vec![0; rank.max(0) as usize];
            (0..).zip(&mut signature).for_each(|(axis, size)| _ = (api.signature_size)(tensor, axis, size));
            Declaration {
                name: (api.name)(tensor).optional().unwrap_or_default().into_owned(),
                type_code: (api.type_code)(tensor),
                signature,
                quantization: (api.quantization)(tensor),
                // This API cannot tell. A sparse tensor has too few bytes for its shape, so its reader stays with TFLite.
                sparsity: None,
                is_variable: (api.is_variable)(tensor) != 0,
            }
        }
    }

    fn resize(&self, tensor: i32, sizes: List<i32>) -> Status {
        // SAFETY: as for `storage`.
        unsafe { (api().resize)(*self, (api().tensor)(*self, tensor), sizes) }
    }

    fn make_dynamic(&self, tensor: i32) {
        // SAFETY: as for `storage`.
        unsafe { (api().make_dynamic)((api().tensor)(*self, tensor)) }
    }

    fn report(&self, message: &CStr) {
        // SAFETY: the format takes one string.
        unsafe { (api().report)(*self, c"%s".as_ptr(), message.as_ptr()) }
    }
}

/// `TfLiteOpaqueDelegateParams`
#[repr(C)]
struct Params<'a> {
    _delegate: Opaque,
    settings: &'a Settings,
    nodes: List<i32>,
    _inputs: List<i32>,
    outputs: List<i32>,
}

extern "C" fn init(context: Context, params: &Params, _len: usize) -> Box<Handle> {
    Handle::new(&context, params.nodes.get(), params.outputs.get(), params.settings.options.clone())
}

extern "C" fn free(_context: Context, kernel: Option<Box<Handle>>) {
    release(kernel);
}

extern "C" fn prepare(context: Context, node: Opaque) -> Status {
    // SAFETY: this is what `init` returned, and an interpreter makes one call at a time.
    unsafe { &mut *(api().kernel)(node) }.prepare(&context)
}

extern "C" fn invoke(context: Context, node: Opaque) -> Status {
    // SAFETY: as for `prepare`.
    unsafe { &mut *(api().kernel)(node) }.invoke(&context)
}

extern "C" fn take_nodes(context: Context, delegate: Opaque, settings: &Settings) -> Status {
    const DELEGATE: c_int = 51;
    context.attempt(|| {
        let (api, nodes) = (api(), selection::select(&context, settings)?);
        // SAFETY: the operator is new, and the last call takes it over.
        let replace = |nodes| unsafe {
            let operator = (api.create_operator)(DELEGATE, NAME.as_ptr(), 1, ptr::null_mut());
            (api.set_init)(operator, init);
            (api.set_free)(operator, free);
            (api.set_prepare)(operator, prepare);
            (api.set_invoke)(operator, invoke);
            (api.replace)(context, operator, nodes, delegate)
        };
        check(List::lend(&nodes, replace), "replace its nodes")
    })
}

/// A table of a FlatBuffer that TFLite has verified. It passes no length, which the `flatbuffers` crate would need.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Table(NonNull<u8>);

impl Table {
    fn field(self, number: usize) -> Option<NonNull<u8>> {
        // SAFETY: a table starts with the distance back to its index: two lengths, then each field's offset or zero.
        unsafe {
            let index = self.0.offset(-i32::from_le(self.0.cast().read_unaligned()) as isize).cast::<u16>();
            let entry = |at: usize| usize::from(u16::from_le(index.add(at).read_unaligned()));
            let offset = (2 * (2 + number) < entry(0)).then(|| entry(2 + number)).filter(|&offset| offset != 0)?;
            Some(self.0.add(offset))
        }
    }

    fn int(self, number: usize) -> Option<i32> {
        // SAFETY: the schema gives this field four bytes.
        self.field(number).map(|field| i32::from_le(unsafe { field.cast().read_unaligned() }))
    }

    fn table(self, number: usize) -> Option<Self> {
        // SAFETY: the field holds the distance to its content.
        Some(Self(unsafe { self.field(number)?.add(self.int(number)? as usize) }))
    }

    fn text(&self, number: usize) -> Option<Cow<'_, str>> {
        // SAFETY: a string is its length, its bytes and a zero.
        self.table(number).map(|text| unsafe { CStr::from_ptr(text.0.add(4).cast().as_ptr()) }.to_string_lossy())
    }
}

/// Reads `cpu_settings.num_threads`, and the `backends` and `additional_parameters` of `armnn_settings`.
fn settings(tflite_settings: Option<Table>) -> Result<Settings> {
    let [cpu, armnn] = [6, 15].map(|number| tflite_settings?.table(number));
    let threads = cpu.and_then(|cpu| cpu.int(0)).filter(|&threads| threads > 0);
    let text = |number| armnn.as_ref().and_then(|armnn| armnn.text(number)).filter(|text| !text.is_empty());
    let mut pairs = Vec::from_iter(threads.map(|threads| ("threads".to_owned(), threads.to_string())));
    pairs.extend(text(0).map(|backends| ("backends".to_owned(), backends.into_owned())));
    let more: serde_json::Map<_, _> = serde_json::from_str(&text(2).unwrap_or("{}".into()))
        .map_err(|cause| error!(Input, "additional_parameters is not a JSON object: {cause}"))?;
    pairs.extend(
        more.into_iter().map(|(key, value)| (key, value.as_str().map_or_else(|| value.to_string(), String::from))),
    );
    Settings::new(pairs)
}

/// `TfLiteOpaqueDelegateBuilder`
#[repr(C)]
struct Builder {
    settings: *mut Settings,
    prepare: extern "C" fn(Context, Opaque, &Settings) -> Status,
    buffer_functions: [Opaque; 3],
    flags: i64,
}

extern "C" fn create(tflite_settings: Option<Table>) -> Opaque {
    let made = guarded(|| {
        let api = API.as_ref().map_err(Clone::clone)?;
        let (settings, buffer_functions) = (Box::into_raw(Box::new(settings(tflite_settings)?)), [ptr::null_mut(); 3]);
        // SAFETY: TFLite copies the builder.
        Ok(unsafe {
            (api.create_delegate)(&Builder {
                settings,
                prepare: take_nodes,
                buffer_functions,
                flags: ALLOWS_DYNAMIC_TENSORS,
            })
        })
    });
    made.inspect_err(|error| log(error)).unwrap_or(ptr::null_mut())
}

extern "C" fn destroy(delegate: Opaque) {
    if !delegate.is_null() {
        // SAFETY: `create` made it, with its settings in a box.
        unsafe {
            drop((api().delegate_data)(delegate));
            (api().delete_delegate)(delegate);
        }
    }
}

extern "C" fn error_number(_delegate: Opaque) -> c_int {
    0
}

/// `TfLiteOpaqueDelegatePlugin`
#[repr(C)]
struct Plugin {
    create: extern "C" fn(Option<Table>) -> Opaque,
    destroy: extern "C" fn(Opaque),
    error_number: extern "C" fn(Opaque) -> c_int,
}

/// `TfLiteStableDelegate`. Each text is a reference to its first byte, which unlike a pointer can be shared.
#[repr(C)]
struct StableDelegate {
    abi_version: &'static u8,
    name: &'static u8,
    version: &'static u8,
    plugin: &'static Plugin,
}

#[unsafe(export_name = "TFL_TheStableDelegate")]
static STABLE_DELEGATE: StableDelegate = StableDelegate {
    abi_version: &b"1.0.0\0"[0],
    name: &b"corten\0"[0],
    version: &concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes()[0],
    plugin: &Plugin { create, destroy, error_number },
};
