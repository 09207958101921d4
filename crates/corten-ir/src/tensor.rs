//! Dense row-major arrays that share their bytes.

use alloc::borrow::Cow;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::{Buffer, DType, Element, Result, Scalar, ensure, error, fallible, host, limits};

/// Bytes that tensors can point into: an allocation, a mapped file, a caller's array.
pub trait Memory: Any + Send + Sync {
    fn bytes(&self) -> &[u8];

    /// The number of bytes, without fetching them.
    fn size(&self) -> usize {
        self.bytes().len()
    }

    /// If the bytes are on an NVIDIA card: its ordinal, and their address there.
    fn cuda_address(&self) -> Option<(usize, u64)> {
        None
    }

    /// Copies bytes that are on a card to the host, so that [`bytes`](Self::bytes) cannot fail.
    fn fetch(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if the bytes may no longer be what they were, as when a mapped file has been overwritten.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    /// A [`Tensor::fresh_serial`], if the bytes never change. Tensors that are made apart but point to the same place
    /// are then known to be equal, so plans share their packed form.
    fn serial(&self) -> Option<usize> {
        None
    }

    /// Copies the bytes from `start` on, or fails if they may have changed. Unlike reading a mapping, this is safe
    /// while another process is rewriting the file.
    fn read_into(&self, start: usize, target: &mut [u8]) -> Result<()> {
        self.check_unchanged()?;
        target.copy_from_slice(&self.bytes()[start..][..target.len()]);
        Ok(())
    }

    /// Says that `range` will not be read soon, so a mapping can give its pages back.
    fn release(&self, _range: Range<usize>) {}
}

impl Memory for Buffer {
    fn bytes(&self) -> &[u8] {
        self
    }
}

impl Memory for &'static [u8] {
    fn bytes(&self) -> &[u8] {
        self
    }
}

impl<T: Element> Memory for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// An immutable array. Cloning shares the bytes, which need not be aligned.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    memory: Arc<dyn Memory>,
    range: Range<usize>,
    /// With the start of the range, stands for the contents of a tensor too large to hash.
    serial: usize,
}

impl Tensor {
    /// Tensors up to this many bytes are identified by their contents, and may be read while a graph is built.
    /// An importer copies them out of a mapped file.
    pub const SMALL: usize = 1 << 16;

    /// Takes over `values` without copying them.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        let count = values.len();
        ensure!(
            Self::byte_len(T::DTYPE, shape)? == size_of_val(&values[..]),
            Input,
            "{count} values do not fill shape {shape:?}"
        );
        Self::from_memory(T::DTYPE, shape, Arc::new(values), 0)
    }

    /// A tensor whose elements start `offset` bytes into `memory`.
    pub fn from_memory(dtype: DType, shape: &[usize], memory: Arc<dyn Memory>, offset: usize) -> Result<Self> {
        let (needed, held) = (Self::byte_len(dtype, shape)?, memory.size().checked_sub(offset));
        ensure!(held >= Some(needed), Input, "{dtype} {shape:?} needs {needed} bytes, but has {}", held.unwrap_or(0));
        let serial = memory.serial().unwrap_or_else(Self::fresh_serial);
        Ok(Self { dtype, shape: shape.to_vec(), memory, range: offset..offset + needed, serial })
    }

    /// A number that no other call returns.
    pub fn fresh_serial() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    /// A tensor whose bytes start as zeros and are then written by `fill`.
    pub fn filled(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut buffer = Buffer::zeroed(Self::byte_len(dtype, shape)?)?;
        fill(&mut buffer)?;
        Self::from_memory(dtype, shape, Arc::new(buffer), 0)
    }

    /// A tensor whose element at each row-major position is `element(position)`, cast to `dtype`.
    pub fn from_fn(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> Scalar) -> Result<Self> {
        Self::filled(dtype, shape, |bytes| {
            host::each(bytes.len() / dtype.size(), |index| element(index).store(dtype, bytes, index))
        })
    }

    /// The bytes that a tensor of this type and shape takes.
    pub fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
        limits::check_shape(shape.iter().copied())?;
        let bytes = shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes * size as u64);
        isize::try_from(bytes).map(isize::cast_unsigned).map_err(|_| error!(Memory, "shape {shape:?} is too large"))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub fn is_small(&self) -> bool {
        self.range.len() <= Self::SMALL
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory.bytes()[self.range.clone()]
    }

    pub fn memory(&self) -> &Arc<dyn Memory> {
        &self.memory
    }

    /// If the tensor is on an NVIDIA card: its ordinal, and the address of the first element there.
    pub fn cuda_address(&self) -> Option<(usize, u64)> {
        self.memory.cuda_address().map(|(card, address)| (card, address + self.range.start as u64))
    }

    /// The elements, borrowed if they are aligned. Fails if `T` is not the tensor's type.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        ensure!(T::DTYPE == self.dtype, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        self.memory.fetch()?;
        let bytes = self.bytes();
        match T::borrow(bytes) {
            Some(aligned) => Ok(Cow::Borrowed(aligned)),
            None => fallible::collect(bytes.chunks_exact(size_of::<T>()).map(T::read)).map(Cow::Owned),
        }
    }

    /// The element at a row-major position.
    pub fn get(&self, index: usize) -> Scalar {
        Scalar::load(self.dtype, self.bytes(), index)
    }

    /// Every element, whatever the type.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + Clone {
        let (dtype, bytes) = (self.dtype, self.bytes());
        (0..self.len()).map(move |index| Scalar::load(dtype, bytes, index))
    }

    pub fn to_floats(&self) -> Vec<f64> {
        self.scalars().map(Scalar::float).collect()
    }

    /// The same bytes under another type and shape of equal size.
    pub fn reinterpret(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let fits = Self::byte_len(dtype, shape)? == self.range.len();
        ensure!(fits, Input, "cannot read {} {:?} as {dtype} {shape:?}", self.dtype, self.shape);
        Ok(Self { dtype, shape: shape.to_vec(), ..self.clone() })
    }

    /// A copy that shares nothing with this tensor.
    pub fn duplicate(&self) -> Result<Self> {
        Self::from_memory(self.dtype, &self.shape, Arc::new(Buffer::copy_of(self.bytes())?), 0)
    }

    /// The bytes, to own and change. They are copied only if something else shares them.
    pub fn into_buffer(self) -> Result<Buffer> {
        let any: &dyn Any = &*self.memory;
        if !any.is::<Buffer>() || self.range != (0..self.memory.bytes().len()) {
            return Buffer::copy_of(self.bytes());
        }
        let any: Arc<dyn Any + Send + Sync> = self.memory;
        let shared = any.downcast::<Buffer>().expect("the type was just checked");
        Arc::try_unwrap(shared).or_else(|shared| Buffer::copy_of(&shared))
    }

    /// As [`Memory::read_into`], from this many bytes into the tensor.
    pub fn read_into(&self, start: usize, target: &mut [u8]) -> Result<()> {
        self.memory.read_into(self.range.start + start, target)
    }

    /// Gives a mapped tensor's pages back to the system. They return if it is read again.
    pub fn release(&self) {
        self.release_bytes(0..self.range.len());
    }

    /// As [`Self::release`], for some of the tensor's bytes.
    pub fn release_bytes(&self, bytes: Range<usize>) {
        self.memory.release(self.range.start + bytes.start..self.range.start + bytes.end);
    }
}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape).hash(state);
        if self.is_small() { self.bytes().hash(state) } else { (self.serial, self.range.start).hash(state) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)?;
        if self.len() <= 8 { write!(f, " {:?}", self.to_floats()) } else { Ok(()) }
    }
}
