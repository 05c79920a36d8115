//! What the API server asks before it stores a database.

use shoal_operator::Error;

use crate::v1::Database;

/// The image that a new database gets.
pub const IMAGE: &str = "mysql:8.4";

/// The image goes into the spec, so that a later release of the operator upgrades no database by surprise.
pub fn default(database: &mut Database, old: Option<&Database>) {
    database
        .spec
        .image
        .get_or_insert_with(|| old.and_then(|it| it.spec.image.clone()).unwrap_or(IMAGE.into()));
}

/// Refuses what no StatefulSet could do, and a setting that would add further lines to the configuration.
pub fn validate(database: &Database, old: Option<&Database>) -> Result<(), Error> {
    if old.is_some_and(|old| old.spec.storage != database.spec.storage) {
        return Err(Error::new("spec.storage cannot be changed"));
    }
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
    };
    match database.spec.settings.iter().find(|(name, value)| !is_name(name) || value.contains(['\n', '\r'])) {
        Some((name, _)) => {
            Err(Error::new(format!("spec.settings: {name:?} must be an option with a value of one line")))
        }
        None => Ok(()),
    }
}
