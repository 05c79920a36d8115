//! The flags of the cloud controllers.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::ArgAction;
use shoal_controllers::{CloudSettings, StaticProvider};
use tracing::warn;

#[derive(clap::Args)]
pub struct CloudFlags {
    /// `static` runs the cloud controllers from --cloud-config; `external` or nothing leaves them off
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    cloud_provider: String,
    /// The provider's file of machines and address pools, which is reloaded when it changes
    #[arg(long, value_name = "FILE", default_value = "", hide_default_value = true)]
    cloud_config: std::ffi::OsString,
    /// Publish routes to each node's pods, for `shoal routes`; no effect without a provider
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    configure_cloud_routes: bool,
}

impl CloudFlags {
    /// Whether there is a provider for that cloud controller to work with.
    pub fn enables(&self, controller: &str) -> bool {
        self.cloud_provider == "static"
            && (self.configure_cloud_routes || controller != "node-route-controller")
    }

    pub fn is_static(&self) -> Result<bool> {
        match self.cloud_provider.as_str() {
            "" | "external" => Ok(false),
            "static" => Ok(true),
            other => bail!(
                "there is no cloud provider {other:?}; pass --cloud-provider=static, or `external` and run that \
                 cloud's own controller manager"
            ),
        }
    }

    pub fn resolve(&self) -> Result<CloudSettings> {
        let mut settings = CloudSettings::default();
        settings.routes = self.configure_cloud_routes;
        match (self.is_static()?, self.cloud_config.is_empty()) {
            (false, true) => {}
            (false, false) => warn!("--cloud-config has no effect without --cloud-provider=static"),
            (true, true) => bail!("--cloud-provider=static needs --cloud-config"),
            (true, false) => {
                let provider =
                    StaticProvider::open(&PathBuf::from(&self.cloud_config)).context("--cloud-config")?;
                settings.provider = Some(Arc::new(provider));
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn resolve(line: &str) -> Result<CloudSettings> {
        let command = CloudFlags::augment_args(clap::Command::new("run").no_binary_name(true));
        CloudFlags::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)?.resolve()
    }

    #[test]
    fn a_provider_runs_only_when_it_is_named_and_usable() {
        for line in
            ["", "--cloud-provider= --cloud-config=", "--cloud-provider=external --cloud-config=/none"]
        {
            assert!(resolve(line).unwrap().provider.is_none(), "{line}");
        }
        let cases = [
            ("--cloud-provider=aws", "no cloud provider \"aws\""),
            ("--cloud-provider=static", "needs --cloud-config"),
            ("--cloud-provider=static --cloud-config=/nonexistent", "cannot use \"/nonexistent\""),
        ];
        for (line, expected) in cases {
            let message = format!("{:#}", resolve(line).unwrap_err());
            assert!(message.contains(expected), "{line}: {message}");
        }
    }
}
