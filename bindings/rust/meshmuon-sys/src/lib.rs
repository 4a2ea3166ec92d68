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

/// Does nothing: without the `dynamic` feature the library is linked.
#[cfg(not(feature = "dynamic"))]
pub fn load() -> Result<(), String> {
    Ok(())
}

#[allow(non_camel_case_types, clippy::missing_safety_doc)]
#[rustfmt::skip]
mod bindings;
pub use bindings::*;
