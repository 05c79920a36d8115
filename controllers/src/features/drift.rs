//! Fails for a spec field of `k8s-openapi`'s newest release that no view reads and that `unread_fields.txt` does not list.
//!
//! A program can have the types of only one release, and users' programs choose 1.34's. So this reads the newest
//! release's source. A view counts as reading a field if a nonsensical value there changes what it makes of an object.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::NEWEST;
use crate::Settings;

type Describe = fn(&str) -> String;

/// A struct of the API.
#[derive(Default)]
struct Type {
    /// The group, version and kind, if it is a resource.
    resource: Vec<String>,
    fields: Vec<Field>,
}

struct Field {
    name: String,
    is_list: bool,
    /// The path of its type within the release, if that is a struct of the API.
    of: Option<String>,
}

/// The directory with the types of `k8s-openapi`'s newest release.
fn newest_release() -> PathBuf {
    let arguments = ["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"];
    let output =
        Command::new(env!("CARGO")).args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let package =
        metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "k8s-openapi").unwrap();
    let release = package["features"]["latest"][0].as_str().unwrap();
    assert_eq!(
        release,
        format!("v{NEWEST}").replace('.', "_"),
        "follow the new release, as CONTRIBUTING.md says"
    );
    Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("src").join(release)
}

/// Adds the types under `dir` by their paths, such as `api::apps::v1::Deployment`.
fn read_types(dir: &Path, module: &str, types: &mut BTreeMap<String, Type>) {
    for path in std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_types(&path, &format!("{module}::{}", path.file_name().unwrap().display()), types);
            continue;
        }
        let source = std::fs::read_to_string(path).unwrap();
        let lines = || source.lines().map(str::trim);
        let Some(name) = lines().find_map(|line| line.strip_prefix("pub struct ")?.strip_suffix(" {")) else {
            continue;
        };
        let field = |line: &str| {
            let (name, rust_name) =
                line.strip_prefix('"')?.strip_suffix(',')?.split_once("\" => Field::Key_")?;
            let declared = lines().find_map(|line| line.strip_prefix(&format!("pub {rust_name}: ")))?;
            let of = declared.split_once("crate::").map(|(_, it)| it.trim_end_matches(['>', ',']).to_owned());
            Some(Field {
                name: name.into(),
                is_list: declared.contains("Vec<"),
                of: of.filter(|_| !declared.contains("Map<")),
            })
        };
        let constant =
            |name| lines().find_map(|line| line.strip_prefix(&format!("const {name}: &'static str = \"")));
        let resource = ["GROUP", "VERSION", "KIND"]
            .into_iter()
            .filter_map(|it| Some(constant(it)?.trim_end_matches("\";").into()));
        let found = Type { resource: resource.collect(), fields: lines().filter_map(field).collect() };
        types.insert(format!("{module}::{name}"), found);
    }
}

/// Adds `Type.field` for each field of that type which the view does not read, and goes into those that it does.
/// `place` puts a value of the type where it belongs in an object.
fn unread(
    types: &BTreeMap<String, Type>,
    path: &str,
    place: &dyn Fn(Value) -> Value,
    describe: Describe,
    found: &mut BTreeSet<String>,
) {
    let Some(found_type) = types.get(path) else { return };
    // An error also names its position, which any added field would move.
    let outcome = |value| describe(&place(value).to_string()).split(", line: ").next().unwrap().to_owned();
    for Field { name, is_list, of } in &found_type.fields {
        if outcome(json!({name: [[7.5]]})) == outcome(json!({})) {
            found.insert(format!("{}.{name}", path.rsplit("::").next().unwrap()));
        } else if let Some(of) = of {
            let within = |value| place(json!({name: if *is_list { json!([value]) } else { value }}));
            unread(types, of, &within, describe, found);
        }
    }
}

/// For each kind, the fields that `unread_fields.txt` lists.
fn listed() -> BTreeMap<String, BTreeSet<String>> {
    let (mut listed, mut kinds, mut has_reason) = (BTreeMap::<_, BTreeSet<_>>::new(), "", false);
    for line in include_str!("unread_fields.txt").lines().filter(|line| !line.is_empty()) {
        if let Some(names) = line.strip_prefix('[') {
            (kinds, has_reason) = (names.trim_end_matches(']'), false);
        } else if let Some((of, fields)) = line.split_once(": ").filter(|_| !line.starts_with('#')) {
            assert!(has_reason, "{line} needs a reason above it");
            for kind in kinds.split(", ") {
                listed
                    .entry(kind.to_owned())
                    .or_default()
                    .extend(fields.split(' ').map(|it| format!("{of}.{it}")));
            }
        } else {
            has_reason = true;
        }
    }
    listed
}

#[test]
fn each_spec_field_is_read_or_listed_as_irrelevant() {
    let mut types = BTreeMap::new();
    read_types(&newest_release().join("api"), "api", &mut types);
    let views = crate::all(&Settings::default()).into_iter().flat_map(|definition| definition.views());
    let views = BTreeMap::from_iter(
        views.map(|(resource, describe)| (resource.kind().to_string(), (resource, describe))),
    );
    assert!(views.len() > 30);

    let (mut listed, mut problems) = (listed(), Vec::new());
    for (kind, (resource, describe)) in views {
        let id = [resource.group(), resource.version(), resource.kind()].map(|it| it.as_str());
        let (_, found) = types
            .iter()
            .find(|(_, it)| it.resource == id)
            .unwrap_or_else(|| panic!("{NEWEST} has no {id:?}"));
        let Some(spec) = found.fields.iter().find(|it| it.name == "spec").and_then(|it| it.of.as_ref())
        else {
            continue;
        };
        assert!(!types[spec].fields.is_empty(), "the source of {spec} has another form than this test reads");
        let (mut fields, listed) = (BTreeSet::new(), listed.remove(&kind).unwrap_or_default());
        unread(&types, spec, &|spec| json!({"spec": spec}), describe, &mut fields);
        problems
            .extend(fields.difference(&listed).map(|it| format!("{kind}: {it} is neither read nor listed")));
        problems.extend(
            listed.difference(&fields).map(|it| format!("{kind}: {it} is listed, but is read or gone")),
        );
    }
    problems.extend(listed.keys().map(|kind| format!("{kind} is listed, but has no view with a spec")));
    assert!(problems.is_empty(), "see features/unread_fields.txt:\n{}", problems.join("\n"));
}
