//! The earlier names of public items.

use crate::{Listing, ProviderFuture, SelectionError, list_controllers};

/// The earlier name of [`ProviderFuture`].
#[deprecated(note = "renamed to `ProviderFuture`")]
pub type Answer<'a, T> = ProviderFuture<'a, T>;

/// The earlier name of [`list_controllers`].
#[deprecated(note = "renamed to `list_controllers`")]
pub fn survey(
    has_flag: impl Fn(&str) -> bool,
    list: &[impl AsRef<str>],
) -> Result<Vec<Listing>, SelectionError> {
    list_controllers(has_flag, list)
}
