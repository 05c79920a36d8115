//! What `/flagz` and `/statusz` show of a replica.

use anyhow::Result;
use shoal_controllers::features::{FeatureGates, Gate};
use shoal_operator::internal::{ZPageSettings, ZPages};

use super::Args;
use super::controller_flags::{command, matches, raw};

pub fn of_this_process(gates: FeatureGates) -> Result<ZPages> {
    let words = crate::command_line().into_iter().skip(2).map(|word| word.to_string_lossy().into_owned());
    let (command, matches) = (command::<Args>(), matches(command::<Args>(), words)?);
    let flags = command
        .get_arguments()
        .filter_map(|arg| Some((arg.get_long()?.into(), without_password(raw(&matches, arg)))));
    let settings = Box::new(move |version| {
        let features = gates.at(version);
        let (has_flagz, has_statusz) =
            (features.has(Gate::ComponentFlagz), features.has(Gate::ComponentStatusz));
        ZPageSettings { has_flagz, has_statusz, emulated: features.version() }
    });
    Ok(ZPages { flags: flags.filter(|(name, _): &(String, _)| name != "version").collect(), settings })
}

/// Flags name secrets only by their files, but a server's address may have a user and a password before an `@`.
fn without_password(value: String) -> String {
    match value.rsplit_once('@') {
        Some((before, host)) if before.contains(':') => format!("CLASSIFIED@{host}"),
        _ => value,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_password_is_shown() {
        assert_eq!(super::without_password("https://me:p@ss@api:6443".into()), "CLASSIFIED@api:6443");
        assert_eq!(super::without_password("admin@kubernetes".into()), "admin@kubernetes");
    }
}
