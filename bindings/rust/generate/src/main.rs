//! Writes `meshmuon-sys/src/bindings.rs` from `include/muon.h`. With `--check`, fails if the two
//! have drifted apart. Needs libclang and rustfmt.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use bindgen::callbacks::{AttributeInfo, FieldInfo, IntKind, ParseCallbacks};
use bindgen::FieldVisibilityKind;

#[derive(Debug)]
struct Conventions;

impl ParseCallbacks for Conventions {
    fn int_macro(&self, _name: &str, _value: i64) -> Option<IntKind> {
        Some(IntKind::I32)
    }

    /// Structs gain fields, so no literal may list them.
    fn add_attributes(&self, _item: &AttributeInfo<'_>) -> Vec<String> {
        vec!["#[non_exhaustive]".to_owned()]
    }

    /// A reserved field may get a name.
    fn field_visibility(&self, field: FieldInfo<'_>) -> Option<FieldVisibilityKind> {
        (field.field_name == "reserved").then_some(FieldVisibilityKind::Private)
    }

    /// Drops Doxygen's markup, and line breaks, so that rewrapping a comment changes nothing.
    fn process_comment(&self, comment: &str) -> Option<String> {
        let words = comment
            .trim_start_matches('<')
            .split_whitespace()
            .map(|word| word.trim_start_matches("::"));
        let text = words.collect::<Vec<_>>().join(" ");
        let mut parts = text.split(" @param ");
        let summary = parts.next()?.to_owned();
        let params = parts.map(|param| format!("`{}", param.replacen(' ', "`: ", 1)));
        Some(params.fold(summary, |text, param| format!("{text}\n\n{param}")))
    }
}

fn generate(header: &Path) -> Result<String, Box<dyn Error>> {
    let bindings = bindgen::builder()
        .header(header.to_string_lossy())
        .allowlist_item("(muon|MUON)_.*")
        .rust_target("1.82".parse()?)
        .use_core()
        .prepend_enum_name(false)
        .translate_enum_integer_types(true)
        .merge_extern_blocks(true)
        .disable_header_comment()
        .parse_callbacks(Box::new(Conventions))
        .generate()?
        .to_string();

    // C gives an enum's constants the type `int`, as the fields that take them have.
    let bindings = bindings.replace(" = u32;", " = i32;");
    // The macro either links the functions or looks them up at run time.
    let (types, functions) = bindings
        .split_once("unsafe extern \"C\" {\n")
        .ok_or("bindgen wrote no block of functions")?;
    Ok(format!(
        "// @generated from muon.h by `cargo run -p generate`.\n\n{types}functions! {{\n{functions}"
    ))
}

fn run() -> Result<(), Box<dyn Error>> {
    let sys = Path::new(env!("CARGO_MANIFEST_DIR")).join("../meshmuon-sys");
    let output = sys.join("src/bindings.rs");
    let arguments: Vec<String> = env::args().skip(1).collect();
    let fresh = generate(&sys.join("native/include/muon.h"))?;
    match arguments.as_slice() {
        [] => Ok(fs::write(output, fresh)?),
        [flag] if flag == "--check" => compare(&fs::read_to_string(output)?, &fresh),
        _ => Err("usage: generate [--check]".into()),
    }
}

fn compare(committed: &str, fresh: &str) -> Result<(), Box<dyn Error>> {
    if committed == fresh {
        return Ok(());
    }
    let pairs = committed.lines().zip(fresh.lines());
    let line = 1 + pairs.take_while(|(old, new)| old == new).count();
    Err(format!(
        "bindings.rs differs from muon.h at line {line}: run `cargo run -p generate` in bindings/rust"
    )
    .into())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
