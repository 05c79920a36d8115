//! Accepts a subcommand's flags in front of its name, as kubectl does and clap does not.

use std::ffi::OsString;

use clap::{Arg, Command};

/// The command line with its subcommand first, so that `shoal -n shop keys` reads as `shoal keys -n shop`.
pub fn subcommand_first(program: &Command, arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments = Vec::from_iter(arguments);
    let rest = arguments.get_mut(1..).unwrap_or_default();
    if let Some(position) = program.get_subcommands().find_map(|command| position_of(command, rest)) {
        rest[..=position].rotate_right(1);
    }
    arguments
}

/// Where `command` is named, if only its own flags and their values come before that.
fn position_of(command: &Command, arguments: &[OsString]) -> Option<usize> {
    let mut position = 0;
    loop {
        let argument = arguments.get(position)?.to_string_lossy();
        if argument == command.get_name() {
            return Some(position);
        }
        position += if takes_next_argument(command, &argument)? { 2 } else { 1 };
    }
}

/// `None` if `argument` is no flag of `command`.
fn takes_next_argument(command: &Command, argument: &str) -> Option<bool> {
    let has_value = |flag: &Arg| flag.get_action().takes_values() && !flag.is_require_equals_set();
    if let Some(long) = argument.strip_prefix("--") {
        let name = long.split('=').next()?;
        let is_named = |flag: &&Arg| {
            flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|it| it.contains(&name))
        };
        return Some(has_value(command.get_arguments().find(is_named)?) && name == long);
    }
    // Short flags may be joined, and the last may have its value attached, as in `-Aojson`.
    let mut letters = argument.strip_prefix('-').filter(|it| !it.is_empty())?.chars();
    while let Some(letter) = letters.next() {
        if has_value(command.get_arguments().find(|flag| flag.get_short() == Some(letter))?) {
            return Some(letters.next().is_none());
        }
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use clap::Subcommand;

    use super::*;
    use crate::cli::AdminCommand;

    #[test]
    fn a_subcommand_moves_past_its_own_flags_and_nothing_else() {
        let program = AdminCommand::augment_subcommands(Command::new("shoal"));
        for (given, expected) in [
            ("shoal", "shoal"),
            ("shoal keys -n shop", "shoal keys -n shop"),
            ("shoal -n shop explain deploy web", "shoal explain -n shop deploy web"),
            ("shoal -nshop --context=a keys -o json", "shoal keys -nshop --context=a -o json"),
            ("shoal -Awo json --failing keys", "shoal keys -Awo json --failing"),
            ("shoal --master https://a shards", "shoal shards --master https://a"),
            // A value may be spelled like a subcommand.
            ("shoal -n keys explain pod keys", "shoal explain -n keys pod keys"),
            ("shoal --context shards keys", "shoal keys --context shards"),
            // These are left for clap to answer or refuse.
            ("shoal --context keys", "shoal --context keys"),
            ("shoal --version keys", "shoal --version keys"),
            ("shoal --failing shards", "shoal --failing shards"),
            ("shoal -- keys", "shoal -- keys"),
            ("shoal help keys", "shoal help keys"),
        ] {
            let moved = subcommand_first(&program, given.split(' ').map(OsString::from));
            assert_eq!(moved.join(" ".as_ref()), expected);
        }
    }
}
