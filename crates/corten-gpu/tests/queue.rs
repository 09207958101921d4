//! Products on a queue and buffers of the test's own, against the definition.

use std::ptr;

use corten_compile::{Gemm, Matrix, Order};
use corten_gpu::gemm::QueueBlas;
use corten_ir::DType;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR, ClMem};
use opencl3::types::CL_BLOCKING;

/// Where element `(row, column)` of a matrix of the batch lies.
fn position(gemm: &Gemm, matrix: Matrix, [number, row, column]: [usize; 3]) -> usize {
    let is_by_rows = matrix.transposed == (gemm.order == Order::ColumnMajor);
    let (line, within) = if is_by_rows { (row, column) } else { (column, row) };
    matrix.offset + number * matrix.stride.unwrap() + line * matrix.leading.unwrap() + within
}

fn random_gemm(rng: &mut fastrand::Rng) -> Gemm {
    // Half of the products are aligned, so that their kernels use vectors.
    let unit = [1, 4][rng.usize(..2)];
    let [m, n, k] = [20, 20, 200].map(|most| unit * rng.usize(1..most));
    let order = [Order::RowMajor, Order::ColumnMajor][rng.usize(..2)];
    let [a, b, c] = [(m, k), (k, n), (m, n)].map(|(rows, columns)| {
        let transposed = rng.bool();
        let (lines, len) = if transposed == (order == Order::ColumnMajor) { (rows, columns) } else { (columns, rows) };
        let [offset, leading, gap] = [0, len, 0].map(|least| least + unit * rng.usize(..3));
        Matrix { transposed, offset, leading: Some(leading), stride: Some(lines * leading + gap) }
    });
    Gemm { m, n, k, batch: rng.usize(1..3), order, a, b, c, alpha: 0.5, beta: [0.0, -2.0][rng.usize(..2)] }
}

#[test]
fn only_the_matrices_of_c_change() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: this is the only test of its program, and no driver has started a thread that reads the environment.
    unsafe { std::env::set_var("CORTEN_CACHE", cache.path()) };
    let Some(&device) = get_all_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default().first() else {
        let wanted = std::env::var("CORTEN_TEST_BACKENDS").unwrap_or_default();
        assert!(!wanted.contains("opencl"), "there is no OpenCL device");
        return eprintln!("skipped: there is no OpenCL device");
    };
    let device = Device::new(device);
    let (context, mut rng) = (Context::from_device(&device).unwrap(), fastrand::Rng::with_seed(1));
    let properties = device.queue_on_host_properties().unwrap() & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    let queue = CommandQueue::create_default(&context, properties).unwrap();
    // SAFETY: it is a queue.
    let blas = unsafe { QueueBlas::new(queue.get()) }.unwrap();

    for _ in 0..8 {
        let gemm = random_gemm(&mut rng);
        // Small whole numbers make every sum exact.
        let mut values = [gemm.a, gemm.b, gemm.c].map(|matrix| {
            let len = matrix.offset + gemm.batch * matrix.stride.unwrap();
            (0..len).map(|_| rng.i8(-8..8).into()).collect::<Vec<f32>>()
        });
        let buffers = values.each_mut().map(|values| {
            // SAFETY: the values are copied before the call returns.
            unsafe { Buffer::<f32>::create(&context, CL_MEM_COPY_HOST_PTR, values.len(), values.as_mut_ptr().cast()) }
                .unwrap()
        });
        let (handles, [a, b, c]) = (buffers.each_ref().map(ClMem::get), &mut values);
        let mut found = vec![0.0; c.len()];
        // SAFETY: the buffers are distinct, and the read blocks until it has filled `found`.
        let (too_long, null) = unsafe {
            blas.gemm(&gemm, DType::F32, handles).unwrap();
            queue.enqueue_read_buffer(&buffers[2], CL_BLOCKING, 0, &mut found, &[]).unwrap();
            (
                blas.gemm(&Gemm { batch: 9, ..gemm }, DType::F32, handles),
                blas.gemm(&gemm, DType::F32, [ptr::null_mut(); 3]),
            )
        };
        assert!(too_long.unwrap_err().to_string().contains("A needs a buffer of"));
        assert!(null.unwrap_err().to_string().contains("null"));

        for element in 0..gemm.batch * gemm.m * gemm.n {
            let at @ [number, row, column] = [element / gemm.n / gemm.m, element / gemm.n % gemm.m, element % gemm.n];
            let term = |step| {
                a[position(&gemm, gemm.a, [number, row, step])] * b[position(&gemm, gemm.b, [number, step, column])]
            };
            let old = &mut c[position(&gemm, gemm.c, at)];
            *old = gemm.alpha as f32 * (0..gemm.k).map(term).sum::<f32>() + gemm.beta as f32 * *old;
        }
        assert!(found == *c, "{gemm:?}");
    }
}
