//! Compiles the protos with `protox`, so that building needs no `protoc`.

use std::path::PathBuf;

/// The fields that `Serialize` cannot be derived for, or would show as bare numbers.
const SPELLED: [(&str, &str); 9] = [
    ("KeyStatus.state", "state"),
    ("KeyStatus.next_run", "time"),
    ("KeyStatus.running_since", "time"),
    ("HistoryEntry.time", "time"),
    ("Outcome.at", "time"),
    ("Outcome.took", "duration"),
    ("Explanation.health", "health"),
    ("ExplainResponse.health", "health"),
    ("ListKeysRequest.states", "states"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=shoal");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(
        ["admin", "diagnostics", "mesh", "replica"].map(|name| format!("shoal/v1/{name}.proto")),
    )?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let mut builder = tonic_prost_build::configure()
        .message_attribute(".shoal.v1", r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#);
    for (field, function) in SPELLED {
        let attribute = format!(r#"#[serde(serialize_with = "crate::json::{function}")]"#);
        builder = builder.field_attribute(format!(".shoal.v1.{field}"), attribute);
    }
    Ok(builder.compile_fds(compiler.file_descriptor_set())?)
}
