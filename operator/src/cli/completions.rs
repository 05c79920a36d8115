//! `shoal completions`: a script that completes commands and flags.

use anyhow::Result;
use clap_complete::Shell;

use crate::cli::output::emit;

/// The arguments of `completions`.
#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to write the script for
    shell: Shell,
}

impl CompletionsArgs {
    /// Prints the script for the program whose whole command line is `command`.
    pub fn print(self, mut command: clap::Command) -> Result<()> {
        let (name, mut script) = (command.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        emit(String::from_utf8(script)?.trim_end()).map(drop)
    }
}
