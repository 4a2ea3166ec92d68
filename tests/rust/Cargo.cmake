# Where Cargo is and where it builds, for the suites that run Rust programs. Those programs are made
# by the fixture rust_programs, and find libmuon through MUON_CARGO_LIBRARY_PATH.
find_program(MUON_CARGO cargo)
set(MUON_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where Cargo builds")
set(MUON_CARGO_LIBRARY_PATH "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:muon>")
