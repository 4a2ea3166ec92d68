//! What every wrapper needs to cross the C boundary.

use std::any::Any;
use std::ffi::{c_char, CStr, CString};
use std::mem::{size_of, MaybeUninit};
use std::ptr;
use std::time::Duration;

use crate::error::check;
use crate::{sys, Error, ErrorKind, Result};

/// Defines an enum that mirrors C constants, and that carries any value which a newer library adds.
macro_rules! c_enum {
    (
        $(#[$attribute:meta])*
        $name:ident { $($(#[$about:meta])* $variant:ident = $constant:ident,)* }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $(#[$attribute])*
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* $variant,)*
            // Hidden, because a later version gives such a value a name: only `_` may match it.
            #[doc(hidden)]
            #[non_exhaustive]
            Unknown(i32),
        }

        // Some enums cross the boundary in one direction only.
        #[allow(dead_code)]
        impl $name {
            pub(crate) fn to_raw(self) -> i32 {
                match self {
                    $(Self::$variant => $crate::sys::$constant,)*
                    Self::Unknown(raw) => raw,
                }
            }

            pub(crate) fn from_raw(raw: i32) -> Self {
                match raw {
                    $($crate::sys::$constant => Self::$variant,)*
                    _ => Self::Unknown(raw),
                }
            }
        }
    };
}

/// A C struct with these fields, and the library's defaults in the others.
macro_rules! filled {
    (sys::$type:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        let mut raw = <$crate::sys::$type as $crate::ffi::Init>::init()?;
        $(raw.$field = filled!(@value $field $(, $value)?);)*
        raw
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident, $value:expr) => { $value };
}

/// A builder's methods that each set the field of their own name.
macro_rules! setters {
    ($($(#[$about:meta])* $field:ident($argument:ident: $type:ty) = $value:expr;)*) => {$(
        $(#[$about])*
        pub fn $field(mut self, $argument: $type) -> Self {
            self.$field = $value;
            self
        }
    )*};
}

/// `flags`, with `bit` set or cleared.
pub(crate) fn with_flag(flags: i32, bit: i32, set: bool) -> i32 {
    if set {
        flags | bit
    } else {
        flags & !bit
    }
}

pub(crate) fn load() -> Result<()> {
    sys::load().map_err(|reason| Error::new(ErrorKind::Unavailable, reason.to_string()))
}

/// A C struct with an `_init` function.
pub(crate) trait Init: Sized {
    fn init() -> Result<Self>;
}

macro_rules! initialised_by {
    ($($type:ident: $function:ident,)*) => {$(
        impl Init for sys::$type {
            fn init() -> Result<Self> {
                load()?;
                let mut value = MaybeUninit::<Self>::zeroed();
                // SAFETY: the function writes within the size given, and zero is valid in each field.
                unsafe {
                    check(sys::$function(value.as_mut_ptr(), size_of::<Self>()))?;
                    Ok(value.assume_init())
                }
            }
        }
    )*};
}

initialised_by! {
    muon_algorithm_info: muon_algorithm_info_init,
    muon_attention: muon_attention_init,
    muon_box: muon_box_init,
    muon_bucket_desc: muon_bucket_desc_init,
    muon_bucket_info: muon_bucket_info_init,
    muon_callbacks: muon_callbacks_init,
    muon_checkpoint_desc: muon_checkpoint_desc_init,
    muon_collective_desc: muon_collective_desc_init,
    muon_group_desc: muon_group_desc_init,
    muon_matrix_info: muon_matrix_info_init,
    muon_mesh_desc: muon_mesh_desc_init,
    muon_mesh_info: muon_mesh_info_init,
    muon_optimizer_desc: muon_optimizer_desc_init,
    muon_optimizer_info: muon_optimizer_info_init,
    muon_orthogonalize_desc: muon_orthogonalize_desc_init,
    muon_param_desc: muon_param_desc_init,
    muon_param_info: muon_param_info_init,
    muon_placement: muon_placement_init,
    muon_rank_info: muon_rank_info_init,
    muon_state_info: muon_state_info_init,
    muon_step_desc: muon_step_desc_init,
    muon_step_stats: muon_step_stats_init,
    muon_tensor: muon_tensor_init,
    muon_view: muon_view_init,
}

/// Keeps alive the arrays and strings that a description points to.
#[derive(Default)]
pub(crate) struct Arena(Vec<Box<dyn Any>>);

impl Arena {
    /// Null if there are no items.
    pub(crate) fn array<T: 'static>(&mut self, items: impl IntoIterator<Item = T>) -> *const T {
        let items: Vec<T> = items.into_iter().collect();
        if items.is_empty() {
            return ptr::null();
        }
        let pointer = items.as_ptr();
        self.0.push(Box::new(items));
        pointer
    }

    pub(crate) fn string(&mut self, text: impl Into<Vec<u8>>) -> Result<*const c_char> {
        let text = CString::new(text).map_err(|error| {
            let text = String::from_utf8_lossy(&error.into_vec()).into_owned();
            Error::invalid(format!("{text:?} holds a NUL character"))
        })?;
        Ok(self.array(text.into_bytes_with_nul()).cast())
    }

    pub(crate) fn strings(&mut self, texts: &[impl AsRef<str>]) -> Result<*const *const c_char> {
        let pointers: Result<Vec<_>> = texts
            .iter()
            .map(|text| self.string(text.as_ref()))
            .collect();
        Ok(self.array(pointers?))
    }

    pub(crate) fn sizes(&mut self, sizes: &[usize]) -> *const i64 {
        self.array(sizes.iter().map(|&size| long(size)))
    }
}

/// Saturates: the largest value is past each of the library's limits, so the library refuses it.
pub(crate) fn int(value: usize) -> i32 {
    value.try_into().unwrap_or(i32::MAX)
}

/// Saturates, as [`int`] does.
pub(crate) fn long(value: usize) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

/// Rounds up, because zero has a meaning of its own.
pub(crate) fn milliseconds(duration: Duration) -> i64 {
    let rounded = duration.as_nanos().div_ceil(1_000_000);
    rounded.min(i32::MAX as u128) as i64
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: by the contract.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

/// # Safety
/// `items` is null, or points to `count` items that live for `'a`.
pub(crate) unsafe fn slice<'a, T>(items: *const T, count: i32) -> &'a [T] {
    if items.is_null() || count <= 0 {
        return &[];
    }
    // SAFETY: by the contract.
    unsafe { std::slice::from_raw_parts(items, count as usize) }
}

/// # Safety
/// As for [`slice`].
pub(crate) unsafe fn sizes<T: Copy + Into<i64>>(items: *const T, count: i32) -> Vec<usize> {
    // SAFETY: by the contract.
    let items = unsafe { slice(items, count) };
    items.iter().map(|&item| item.into() as usize).collect()
}
