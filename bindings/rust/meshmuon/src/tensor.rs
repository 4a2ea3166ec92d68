use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use crate::{Device, Error, Result};

c_enum! {
    /// An element type.
    DType {
        /// IEEE single precision.
        F32 = MUON_DTYPE_F32,
        /// bfloat16.
        BF16 = MUON_DTYPE_BF16,
        /// IEEE half precision.
        F16 = MUON_DTYPE_F16,
    }
}

impl DType {
    fn size(self) -> Option<usize> {
        match self {
            Self::F32 => Some(4),
            Self::BF16 | Self::F16 => Some(2),
            Self::Unknown(_) => None,
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// `f32`, and with the `half` feature `half::bf16` and `half::f16`.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The library's name for the type.
    const DTYPE: DType;
}

macro_rules! element {
    ($type:ty, $dtype:ident) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    };
}

element!(f32, F32);
#[cfg(feature = "half")]
element!(half::bf16, BF16);
#[cfg(feature = "half")]
element!(half::f16, F16);

/// Memory that a call reads or writes.
///
/// A slice, array or vector converts with `into()`: `&` for reading, `&mut` for writing too, and a
/// `Vec` by value to give it away. It is then dense and row-major, with the shape that the call
/// expects. [`shaped`](Self::shaped) and [`strided`](Self::strided) describe other layouts.
///
/// ```
/// # use meshmuon::Tensor;
/// let mut columns = [0.0f32; 6];
/// let column_major = Tensor::from(&mut columns).strided([2, 3], [1, 2], 0)?;
/// assert!(Tensor::from(&columns).strided([2, 3], [1, 3], 0).is_err());
/// # Ok::<(), meshmuon::Error>(())
/// ```
pub struct Tensor<'a> {
    base: *mut u8,
    /// The elements at `base`. Whatever the shape and strides reach lies within them.
    pub(crate) len: usize,
    offset: usize,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) writable: bool,
    pub(crate) shape: Option<Vec<usize>>,
    pub(crate) strides: Option<Vec<isize>>,
    _owner: Option<Box<dyn Send + Sync>>,
    _borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a tensor stands for `&[T]`, `&mut [T]` or `Vec<T>`, where T is Send and Sync.
unsafe impl Send for Tensor<'_> {}
// SAFETY: as above, and nothing reaches the memory through `&Tensor`.
unsafe impl Sync for Tensor<'_> {}

impl Tensor<'_> {
    fn new(base: *mut u8, len: usize, dtype: DType, device: Device, writable: bool) -> Self {
        Self {
            base,
            len,
            offset: 0,
            dtype,
            device,
            writable,
            shape: None,
            strides: None,
            _owner: None,
            _borrow: PhantomData,
        }
    }

    /// `len` elements in a GPU's memory.
    ///
    /// # Safety
    ///
    /// The memory is on the mesh's GPU, and stays allocated until the GPU has finished all work
    /// that the call queues, even if the call fails. Other uses are ordered with the call's stream.
    pub unsafe fn from_device_ptr(data: *mut c_void, len: usize, dtype: DType) -> Self {
        Self::new(data.cast(), len, dtype, Device::Cuda, true)
    }

    /// Gives the dense, row-major shape. Fails unless it has exactly the memory's elements.
    pub fn shaped(mut self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        if element_count(&shape) != Some(self.len) {
            let len = self.len;
            let message = format!("the shape {shape:?} does not fit a buffer of {len} elements");
            return Err(Error::invalid(message));
        }
        (self.shape, self.strides, self.offset) = (Some(shape), None, 0);
        Ok(self)
    }

    /// Gives a shape, strides of any sign, and the index of the first element. Fails if they reach
    /// outside the memory, or if the elements of writable memory may overlap.
    pub fn strided(
        mut self,
        shape: impl Into<Vec<usize>>,
        strides: impl Into<Vec<isize>>,
        offset: usize,
    ) -> Result<Self> {
        let (shape, strides) = (shape.into(), strides.into());
        let refuse = |cause: &str| {
            let layout = format!("the shape {shape:?} with strides {strides:?} at offset {offset}");
            Err(Error::invalid(format!("{layout} {cause}")))
        };
        if shape.len() != strides.len() {
            return refuse("needs one stride for each dimension");
        }
        if offset != 0 && self.dtype.size().is_none() {
            return refuse("needs a newer meshmuon crate, which knows the element's size");
        }
        let empty = shape.contains(&0);
        if !empty && !lies_within(&shape, &strides, offset, self.len) {
            return refuse(&format!("reaches outside {} elements", self.len));
        }
        if !empty && self.writable && may_overlap(&shape, &strides) {
            return refuse("overlaps itself, so it cannot be written");
        }
        self.offset = if empty { 0 } else { offset };
        (self.shape, self.strides) = (Some(shape), Some(strides));
        Ok(self)
    }

    pub(crate) fn first_element(&self) -> *mut c_void {
        let size = self.dtype.size().unwrap_or(0);
        self.base.wrapping_add(self.offset * size).cast()
    }
}

pub(crate) fn element_count(shape: &[usize]) -> Option<usize> {
    let mut sizes = shape.iter();
    sizes.try_fold(1usize, |count, &size| count.checked_mul(size))
}

fn lies_within(shape: &[usize], strides: &[isize], offset: usize, len: usize) -> bool {
    let (mut lowest, mut highest) = (offset as i128, offset as i128);
    for (&size, &stride) in shape.iter().zip(strides) {
        let reach = (size as i128 - 1).saturating_mul(stride as i128);
        lowest = lowest.saturating_add(reach.min(0));
        highest = highest.saturating_add(reach.max(0));
    }
    lowest >= 0 && highest < len as i128
}

/// False if each stride clears all that the smaller ones span. The layout lies within its memory.
fn may_overlap(shape: &[usize], strides: &[isize]) -> bool {
    let steps = strides.iter().map(|stride| stride.unsigned_abs());
    let mut dims: Vec<_> = steps.zip(shape).filter(|(_, &size)| size > 1).collect();
    dims.sort_unstable();
    let mut span = 0;
    dims.into_iter().any(|(stride, size)| {
        let overlaps = stride <= span;
        span += stride * (size - 1);
        overlaps
    })
}

impl<'a, T: Element> From<&'a [T]> for Tensor<'a> {
    fn from(data: &'a [T]) -> Self {
        let base = data.as_ptr().cast_mut().cast();
        Self::new(base, data.len(), T::DTYPE, Device::Cpu, false)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Tensor<'a> {
    fn from(data: &'a mut [T]) -> Self {
        let len = data.len();
        Self::new(data.as_mut_ptr().cast(), len, T::DTYPE, Device::Cpu, true)
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Tensor<'a> {
    fn from(data: &'a Vec<T>) -> Self {
        data.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Tensor<'a> {
    fn from(data: &'a mut Vec<T>) -> Self {
        data.as_mut_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Tensor<'a> {
    fn from(data: &'a [T; N]) -> Self {
        data.as_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for Tensor<'a> {
    fn from(data: &'a mut [T; N]) -> Self {
        data.as_mut_slice().into()
    }
}

/// Read-only, since nobody could see what was written.
impl<T: Element> From<Vec<T>> for Tensor<'_> {
    fn from(data: Vec<T>) -> Self {
        let base = data.as_ptr().cast_mut().cast();
        let mut tensor = Self::new(base, data.len(), T::DTYPE, Device::Cpu, false);
        tensor._owner = Some(Box::new(data));
        tensor
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tensor")
            .field("dtype", &self.dtype)
            .field("device", &self.device)
            .field("len", &self.len)
            .field("shape", &self.shape)
            .field("strides", &self.strides)
            .finish_non_exhaustive()
    }
}

/// A CUDA stream to order work on. The default is CUDA's default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a `cudaStream_t`.
    ///
    /// # Safety
    ///
    /// The stream belongs to the mesh's GPU, and outlives every call that it is given to.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }

    pub(crate) fn to_raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}
