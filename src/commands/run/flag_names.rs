//! Accepts underscores in flag names, as kube-controller-manager does and clap does not.

use std::ffi::OsString;

/// The command line with dashes for the underscores in its flags' names, as in `--concurrent_rc_syncs=1`.
pub fn normalize_flags(arguments: impl IntoIterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    arguments.into_iter().map(|argument| match argument.to_str().filter(|text| text.starts_with("--")) {
        Some(text) => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            (name.replace('_', "-") + value).into()
        }
        None => argument,
    })
}
