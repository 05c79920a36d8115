//! Runs cargo and the other programs that this suite needs.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The root of this checkout.
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs a command to its end, and returns its standard output. If it fails, the error has all that it printed.
pub fn run(command: &mut Command) -> Result<String> {
    run_for_both_outputs(command).map(|(stdout, _)| stdout)
}

/// Like [`run`], and also returns the standard error.
pub fn run_for_both_outputs(command: &mut Command) -> Result<(String, String)> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    let args = Vec::from_iter(command.get_args());
    ensure!(output.status.success(), "{program} {args:?} ended with {}:\n{stdout}{stderr}", output.status);
    Ok((stdout, stderr))
}

/// Fails unless `program` is on `PATH`, and then says how to install it.
pub fn require(program: &str, how_to_install: &str) -> Result<()> {
    let answer = run(Command::new(program).arg("--version"));
    answer.map(drop).with_context(|| format!("this test needs {program} on PATH; {how_to_install}"))
}

/// A cargo command for the workspace at `source`, which leaves its programs and documentation in `output`.
///
/// Intermediate files go to the build directory of this test, so that the dependencies are not compiled again.
pub fn cargo(subcommand: &str, source: &Path, output: &Path) -> Command {
    let mut command = Command::new(env!("CARGO"));
    // Cargo finds its configuration from the working directory, and both workspaces should get the same.
    command
        .current_dir(ROOT)
        .args([subcommand, "--locked", "--manifest-path"])
        .arg(source.join("Cargo.toml"));
    command.env("CARGO_TARGET_DIR", output);
    command.envs(Path::new(env!("CARGO_TARGET_TMPDIR")).parent().map(|dir| ("CARGO_BUILD_BUILD_DIR", dir)));
    // Cargo sets these for a test. Some build scripts watch them, and would have everything compiled again.
    for (name, _) in env::vars_os() {
        let is_named = |prefix: &&str| name.to_string_lossy().starts_with(prefix);
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(is_named) {
            command.env_remove(name);
        }
    }
    command
}

/// The members of the workspace at `source`, as `cargo metadata` describes them.
pub fn packages(source: &Path) -> Result<Vec<serde_json::Value>> {
    let mut metadata = cargo("metadata", source, &source.join("target"));
    let mut metadata: serde_json::Value =
        serde_json::from_str(&run(metadata.args(["--no-deps", "--format-version=1"]))?)?;
    Ok(serde_json::from_value(metadata["packages"].take())?)
}
