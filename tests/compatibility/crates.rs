//! Each library of the release still has its public items and its cargo features.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::ONE_AT_A_TIME;
use crate::programs::{ROOT, cargo, packages, require, run, run_for_both_outputs};
use crate::release::Release;

#[test]
fn the_libraries_pass_cargo_semver_checks() -> Result<()> {
    let _turn = ONE_AT_A_TIME.blocking_lock();
    require("cargo-semver-checks", "install it with `cargo install --locked cargo-semver-checks`")?;
    let release = Release::unpack()?;
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compatibility/current");
    // Left to itself, cargo-semver-checks would build the dependencies of each crate apart, twice.
    let released = rustdoc_json(release.cargo("doc")?, &release.output)?;
    let current = rustdoc_json(cargo("doc", Path::new(ROOT), &output), &output)?;

    let libraries = Vec::from_iter(packages(&release.source)?.iter().filter_map(published_library));
    ensure!(!libraries.is_empty(), "the release has no library");
    let mut failures = Vec::new();
    for library in libraries {
        let file = format!("{library}.json");
        let outcome = compare(&released.join(&file), &current.join(&file));
        failures.extend(outcome.err().map(|error| format!("{library}: {error:#}")));
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// cargo-semver-checks does not compare types. The release's controllers and example use most of the public API, so
/// they stand for users' programs.
#[test]
fn programs_of_the_release_compile_against_these_libraries() -> Result<()> {
    let _turn = ONE_AT_A_TIME.blocking_lock();
    let release = Release::unpack()?;
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let files =
        run(Command::new("git").current_dir(ROOT).args(["ls-files", "-z", "-co", "--exclude-standard"]))?;
    for file in files.split_terminator('\0').filter(|file| Path::new(ROOT).join(file).is_file()) {
        let copy = dir.path().join(file);
        fs::create_dir_all(copy.parent().context("a file has a folder")?)?;
        fs::copy(Path::new(ROOT).join(file), copy)?;
    }
    // `shoal-operator` needs today's controllers, so those of the release go last, and are checked by themselves.
    let programs =
        [("examples/guestbook/src", "--workspace"), ("controllers/src", "--package=shoal-controllers")];
    for ((program, checked), units) in programs.into_iter().zip(97..) {
        fs::remove_dir_all(dir.path().join(program))?;
        std::os::unix::fs::symlink(release.source.join(program), dir.path().join(program))?;
        let mut check = cargo("check", dir.path(), &dir.path().join("target"));
        // As in `Release::cargo`, a profile of their own keeps these crates from overwriting those of this checkout.
        for package in packages(dir.path())? {
            check.arg(format!("--config=profile.dev.package.{}.codegen-units={units}", package["name"]));
        }
        run(check.args([checked, "--lib"]))?;
    }
    Ok(())
}

/// cargo-semver-checks cannot see features in rustdoc's JSON.
#[test]
fn no_cargo_feature_is_gone() -> Result<()> {
    let _turn = ONE_AT_A_TIME.blocking_lock();
    let current = packages(Path::new(ROOT))?;
    for released in packages(&Release::unpack()?.source)?.iter().filter(|it| is_published(it)) {
        let name = &released["name"];
        let package =
            current.iter().find(|it| it["name"] == *name).with_context(|| format!("{name} is gone"))?;
        for feature in released["features"].as_object().into_iter().flat_map(|it| it.keys()) {
            ensure!(package["features"].get(feature).is_some(), "{name} has lost its feature {feature}");
        }
    }
    Ok(())
}

fn is_published(package: &Value) -> bool {
    package["publish"] != json!([])
}

/// The name of a package's library, if it has one that users can depend on.
fn published_library(package: &Value) -> Option<String> {
    let library = package["targets"].as_array()?.iter().find(|target| target["kind"] == json!(["lib"]))?;
    library["name"].as_str().filter(|_| is_published(package)).map(str::to_owned)
}

/// Runs a `cargo doc` whose target directory is `output`, and returns the directory with a JSON file for each library.
fn rustdoc_json(mut cargo_doc: Command, output: &Path) -> Result<PathBuf> {
    let dir = output.join("doc");
    // The file of a crate that has since been removed must not be compared.
    let _none_yet = fs::remove_dir_all(&dir);
    cargo_doc.env("RUSTDOC", Path::new(ROOT).join("tests/compatibility/rustdoc-json.sh"));
    run(cargo_doc.args(["--workspace", "--lib", "--no-deps"])).map(|_| dir)
}

fn compare(released: &Path, current: &Path) -> Result<()> {
    let mut command = Command::new("cargo-semver-checks");
    // Whatever the version numbers say, allow what a minor release may do: add items and deprecate them.
    command.args(["semver-checks", "--release-type=minor", "--color=never"]);
    command.arg("--baseline-rustdoc").arg(released).arg("--current-rustdoc").arg(current);
    let (_, log) = run_for_both_outputs(&mut command)?;
    eprint!("{log}");
    // The tool also succeeds when it has skipped every lint.
    let checks = log.split_once(" checks: ").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
    ensure!(checks > Some(0_u32), "no lint ran:\n{log}");
    Ok(())
}
