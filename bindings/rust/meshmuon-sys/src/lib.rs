//! Raw bindings to `muon.h`. The `meshmuon` crate is the safe interface.
//!
//! The library comes from the first of these that applies:
//!
//! 1. With the `dynamic` feature, it is opened at run time; see `load`.
//! 2. With the `bundled` feature, the bundled source is built and linked statically.
//! 3. The folder named by `MUON_LIB_DIR`.
//! 4. pkg-config's package `meshmuon`.
//! 5. The bundled source.
//!
//! `MUON_STATIC=1` links 3 and 4 statically. `MUON_CMAKE_ARGS` is passed to a bundled build, which
//! needs CMake and a C++20 compiler.
//!
//! Structs gain fields in later versions, so make one with its `_init` function:
//!
//! ```
//! use meshmuon_sys::{muon_group_desc, muon_group_desc_init, MUON_OK};
//!
//! let mut group = std::mem::MaybeUninit::<muon_group_desc>::uninit();
//! let mut group = unsafe {
//!     assert_eq!(muon_group_desc_init(group.as_mut_ptr(), size_of_val(&group)), MUON_OK);
//!     group.assume_init()
//! };
//! assert_eq!((group.lr, group.momentum, group.ns_steps), (0.02, 0.95, 5));
//! group.lr = 0.01;
//! ```

use std::fmt;

#[cfg(feature = "dynamic")]
#[macro_use]
mod dynamic;
#[cfg(feature = "dynamic")]
pub use dynamic::{load, load_from};

#[cfg(not(feature = "dynamic"))]
macro_rules! functions {
    ($($declarations:tt)*) => {
        unsafe extern "C" { $($declarations)* }
    };
}

/// Why libmuon could not be opened at run time.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// Does nothing: without the `dynamic` feature the library is linked.
#[cfg(not(feature = "dynamic"))]
pub fn load() -> Result<(), LoadError> {
    Ok(())
}

#[allow(non_camel_case_types, clippy::missing_safety_doc)]
#[rustfmt::skip]
mod bindings;
pub use bindings::*;
