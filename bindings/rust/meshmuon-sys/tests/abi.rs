//! `bindings.rs` asserts every size and offset as it compiles. These tests hold it to the library.

use std::mem::{size_of, MaybeUninit};

use meshmuon_sys::*;

#[test]
fn the_crate_the_header_and_the_library_have_one_version() {
    let header = format!("{MUON_VERSION_MAJOR}.{MUON_VERSION_MINOR}.{MUON_VERSION_PATCH}");
    assert_eq!(env!("CARGO_PKG_VERSION"), header);
    let number = MUON_VERSION_MAJOR * 1_000_000 + MUON_VERSION_MINOR * 1000 + MUON_VERSION_PATCH;
    // SAFETY: the function takes nothing.
    assert_eq!(unsafe { muon_version() }, number);
}

#[test]
fn the_library_writes_its_defaults_where_rust_reads_them() {
    let mut group = MaybeUninit::<muon_group_desc>::uninit();
    // SAFETY: the function fills the bytes that it is given.
    let group = unsafe {
        let status = muon_group_desc_init(group.as_mut_ptr(), size_of::<muon_group_desc>());
        assert_eq!(status, MUON_OK);
        group.assume_init()
    };
    assert_eq!(group.struct_size as usize, size_of::<muon_group_desc>());
    assert_eq!((group.lr, group.momentum), (0.02, 0.95));
    assert_eq!((group.steps, group.nesterov), (5, 1));
}
