//! Checks that the top-level modules of each layered crate import only in one direction.

use std::fs;
use std::path::{Path, PathBuf};

/// Each crate's modules, from the lowest to the highest.
const LAYERS: [(&str, &str); 3] = [
    ("shard", "ids placement tls gate events leases machine inspect peers membership sim deprecated"),
    (
        "actors",
        "backoff digest failpoints metrics protobuf object api fuzzing cache trace history client runtime sdk inspect deprecated",
    ),
    ("operator", "config telemetry server webhook diagnosis plan admin cli sdk"),
];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

/// The first segment of each path that starts at the crate's root, in a module `depth` levels below it.
fn used_modules(source: &str, depth: usize) -> Vec<&str> {
    let to_root = "super::".repeat(depth);
    let mut used = Vec::new();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        used.extend(line.split("crate::").skip(1));
        // An indented `use` is in an inline test module, whose `super` is the file itself.
        used.extend(line.strip_prefix("use ").and_then(|path| path.strip_prefix(&to_root)));
    }
    used.into_iter().filter_map(|path| path.split([':', ';', ' ', '(']).next()).collect()
}

#[test]
fn modules_use_only_lower_layers() {
    let mut violations = Vec::new();
    for (name, layers) in LAYERS {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(name).join("src");
        let level = |module: &str| layers.split(' ').position(|layer| layer == module);
        for file in sources(root.clone()).into_iter().filter(|file| !file.ends_with("lib.rs")) {
            let path = file.strip_prefix(&root).unwrap().with_extension("");
            let modules = Vec::from_iter(path.iter().filter_map(|it| it.to_str()).filter(|it| *it != "mod"));
            let own = level(modules[0]).unwrap_or_else(|| panic!("{} is in no layer", file.display()));
            // A name that is no layer is a re-export of the root, which would hide where it comes from.
            for used in used_modules(&fs::read_to_string(&file).unwrap(), modules.len()) {
                if level(used).is_none_or(|level| level > own) {
                    violations.push(format!("{} uses `crate::{used}`", file.display()));
                }
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}
