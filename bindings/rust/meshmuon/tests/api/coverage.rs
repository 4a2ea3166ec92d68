use std::collections::HashSet;
use std::fs;
use std::path::Path;

/// Constants that need no wrapper: the library enforces its limits and reports its version.
const UNWRAPPED: [&str; 2] = ["MUON_MAX_", "MUON_VERSION_"];

#[test]
fn the_crate_uses_every_function_and_constant_of_the_header() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path| fs::read_to_string(path).unwrap();
    let files = fs::read_dir(root.join("src")).unwrap();
    let source: String = files.map(|file| read(file.unwrap().path())).collect();
    let separator = |c: char| !c.is_alphanumeric() && c != '_';
    let used: HashSet<&str> = source.split(separator).collect();

    let bindings = read(root.join("../meshmuon-sys/src/bindings.rs"));
    let declarations = bindings.lines().filter_map(|line| {
        let line = line.trim_start();
        line.strip_prefix("pub fn ")
            .or(line.strip_prefix("pub const "))
    });
    let names: Vec<&str> = declarations
        .filter_map(|rest| rest.split(separator).next())
        .collect();
    assert!(names.contains(&"muon_step_submit") && names.contains(&"MUON_STEP_EARLY"));

    let is_exempt = |name: &str| UNWRAPPED.iter().any(|prefix| name.starts_with(prefix));
    let missing: Vec<_> = names
        .iter()
        .filter(|name| !used.contains(*name) && !is_exempt(name))
        .collect();
    assert!(missing.is_empty(), "the crate does not wrap {missing:?}");
}
