//! Opens libmuon at run time, behind the same functions that linking gives.

use std::env;
use std::ffi::OsStr;
use std::sync::OnceLock;

use libloading::Library;

use crate::bindings::Table;
use crate::LoadError;

static TABLE: OnceLock<Table> = OnceLock::new();

/// Opens the file named by `MUON_LIBRARY`, or else `libmuon.so.1` from the loader's path, unless a
/// library is open already. Every `muon_*` function does this first, and panics if it fails.
pub fn load() -> Result<(), LoadError> {
    if TABLE.get().is_some() {
        return Ok(());
    }
    let path = env::var_os("MUON_LIBRARY").filter(|path| !path.is_empty());
    let path = path.unwrap_or_else(|| "libmuon.so.1".into());
    // SAFETY: whoever runs the program chose this file, as they would with LD_LIBRARY_PATH.
    let table = unsafe { open(&path) }.map_err(|reason| {
        LoadError(format!(
            "{reason}; set MUON_LIBRARY to the path of libmuon.so.1"
        ))
    })?;
    TABLE.get_or_init(|| table);
    Ok(())
}

/// Opens the library at `path`. Fails if one is open already.
///
/// # Safety
///
/// Opening a file runs its code, so it must be libmuon.
pub unsafe fn load_from(path: impl AsRef<OsStr>) -> Result<(), LoadError> {
    // SAFETY: the caller vouches for the file.
    let table = unsafe { open(path.as_ref()) }.map_err(LoadError)?;
    let already_open = |_| LoadError("libmuon is open already, and cannot be replaced".to_owned());
    TABLE.set(table).map_err(already_open)
}

unsafe fn open(path: &OsStr) -> Result<Table, String> {
    let failed = |error| format!("libmuon could not be loaded: {error}");
    // SAFETY: the caller vouches for the file.
    let library = unsafe { Library::new(path) }.map_err(failed)?;
    // SAFETY: the file is libmuon, and it is never closed.
    unsafe { Table::read(Box::leak(Box::new(library))) }.map_err(failed)
}

pub(crate) fn table() -> &'static Table {
    if let Err(reason) = load() {
        panic!("{reason}");
    }
    TABLE.get().expect("loading fills the table")
}

macro_rules! functions {
    ($(
        $(#[$attribute:meta])*
        pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;
    )*) => {
        pub(crate) struct Table {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        impl Table {
            pub(crate) unsafe fn read(
                library: &'static libloading::Library,
            ) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the field has the type that the header declares.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                })
            }
        }

        $(
            $(#[$attribute])*
            pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps the C function's contract.
                unsafe { (crate::dynamic::table().$name)($($argument),*) }
            }
        )*
    };
}
