//! The source and the program of the release. Both are kept under the target directory for later runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::RELEASED_COMMIT;
use crate::programs::{self, ROOT, require, run};

/// The released commit, unpacked.
pub struct Release {
    pub source: PathBuf,
    /// Where its builds leave their results, apart from those of this checkout.
    pub output: PathBuf,
}

impl Release {
    /// Takes the commit out of this checkout's history, unless an earlier run has.
    pub fn unpack() -> Result<Self> {
        require("git", "install it with your package manager")?;
        require("tar", "install it with your package manager")?;
        let git = || {
            let mut git = Command::new("git");
            git.current_dir(ROOT);
            git
        };
        run(git().args(["cat-file", "-e", RELEASED_COMMIT])).with_context(|| {
            format!("this clone lacks the released commit {RELEASED_COMMIT}; run `git fetch --unshallow`")
        })?;
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compatibility").join(RELEASED_COMMIT);
        let release = Self { source: dir.join("source"), output: dir.join("output") };
        if !release.source.exists() {
            // The source gets its name only when it is complete, so an interrupted run leaves nothing half done.
            let (archive, partial) = (dir.join("source.tar"), dir.join("partial"));
            fs::create_dir_all(&partial)?;
            run(git().args(["archive", RELEASED_COMMIT, "--output"]).arg(&archive))?;
            run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&partial))?;
            fs::remove_file(archive)?;
            use_current_profiles(&partial.join("Cargo.toml"))?;
            fs::rename(partial, &release.source)?;
        }
        Ok(release)
    }

    /// A cargo command for the release's workspace.
    pub fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut command = programs::cargo(subcommand, &self.source, &self.output);
        // Cargo names a crate's files by its version, its path within the workspace and its profile. The first two
        // are the same in this checkout, so without a profile of their own the release's crates would overwrite ours.
        for package in programs::packages(&self.source)? {
            command.arg(format!("--config=profile.dev.package.{}.codegen-units=97", package["name"]));
        }
        Ok(command)
    }

    /// The released `shoal`, as a debug build.
    pub fn program(&self) -> Result<PathBuf> {
        let program = self.output.join("debug/shoal");
        if !program.exists() {
            // Building a test as well gives the dependencies the features with which `cargo test` has built them.
            // `routes` is the smallest.
            run(self.cargo("build")?.args(["--workspace", "--bin=shoal", "--test=routes"]))?;
        }
        Ok(program)
    }
}

/// Gives a manifest the profiles of this checkout, since a dependency is compiled again for any other.
fn use_current_profiles(manifest: &Path) -> Result<()> {
    let released = fs::read_to_string(manifest)?;
    let current = fs::read_to_string(Path::new(ROOT).join("Cargo.toml"))?;
    // The profiles are the last tables of both.
    let start = |text: &str| text.find("\n[profile.").unwrap_or(text.len());
    Ok(fs::write(manifest, [&released[..start(&released)], &current[start(&current)..]].concat())?)
}
