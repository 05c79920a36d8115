//! kube-controller-manager's flags that shoal does not act on. Each is accepted with a warning, or refused if ignoring
//! it would make shoal do something other than it asks.

use anyhow::{Result, bail};
use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Command};
use shoal_operator::internal::duration;
use tracing::warn;

use self::{Handling::*, ValueType::*};

/// What a flag takes. A value that KCM would not parse is an error here too.
#[derive(Clone, Copy)]
enum ValueType {
    Switch,
    Integer,
    Time,
    Text,
}

#[derive(Clone, Copy)]
enum Handling {
    NoEffect,
    /// Refused unless it has one of these values, which ask for what shoal does anyway.
    Refused(&'static [&'static str]),
}

/// Flags that are handled alike, and the reason that is printed.
struct FlagGroup(Handling, &'static [(&'static str, ValueType)], &'static str);

const GROUPS: &[FlagGroup] = &[
    FlagGroup(
        NoEffect,
        &[("profiling", Switch), ("contention-profiling", Switch)],
        "shoal has no Go profiler",
    ),
    FlagGroup(
        NoEffect,
        &[("cluster-name", Text)],
        "only in-tree cloud providers named things after the cluster",
    ),
    FlagGroup(
        NoEffect,
        &[
            ("allow-untagged-cloud", Switch),
            ("external-cloud-volume-plugin", Text),
            ("node-sync-period", Time),
        ],
        "it has none in kube-controller-manager either",
    ),
    FlagGroup(
        NoEffect,
        &[("controller-start-interval", Time)],
        "controllers share their caches, so starting them together adds no load",
    ),
    FlagGroup(NoEffect, &[("kube-api-content-type", Text)], "shoal chooses the encoding for each resource"),
    FlagGroup(
        NoEffect,
        &[("leader-elect-renew-deadline", Time), ("leader-elect-retry-period", Time)],
        "one replica renews the Lease for all every 2 s, and after 12 s without a renewal each pauses and does not exit",
    ),
    FlagGroup(NoEffect, &[("leader-migration-config", Text)], "leader migration is off"),
    FlagGroup(
        NoEffect,
        &[
            ("endpoint-updates-batch-period", Time),
            ("endpointslice-updates-batch-period", Time),
            ("mirroring-endpointslice-updates-batch-period", Time),
        ],
        "shoal batches changes by itself, and only under load",
    ),
    FlagGroup(
        NoEffect,
        &[("attach-detach-reconcile-sync-period", Time), ("disable-attach-detach-reconcile-sync", Switch)],
        "shoal watches every VolumeAttachment",
    ),
    FlagGroup(NoEffect, &[("flex-volume-plugin-dir", Text)], "shoal runs no FlexVolume driver"),
    FlagGroup(NoEffect, &[("pod-eviction-timeout", Time)], "a pod's tolerationSeconds say how long it stays"),
    FlagGroup(NoEffect, &[("show-hidden-metrics-for-version", Text)], "shoal hides no metric"),
    FlagGroup(
        NoEffect,
        &[
            ("log-flush-frequency", Time),
            ("log-json-info-buffer-size", Text),
            ("log-text-info-buffer-size", Text),
        ],
        "each line of the log is written at once",
    ),
    FlagGroup(NoEffect, &[("cert-dir", Text)], "the self-signed certificate stays in memory"),
    FlagGroup(
        NoEffect,
        &[("http2-max-streams-per-connection", Integer)],
        "the secure port has a fixed limit",
    ),
    FlagGroup(NoEffect, &[("permit-address-sharing", Switch)], "the address can always be reused at once"),
    FlagGroup(
        NoEffect,
        &[("authentication-tolerate-lookup-failure", Switch)],
        "a failed lookup is tried again, and never stops a replica",
    ),
    FlagGroup(
        NoEffect,
        &[("controller-shutdown-timeout", Time)],
        "a replica that stops gives its reconciles a fixed time, and then closes their write gate",
    ),
    FlagGroup(NoEffect, &[("min-compatibility-version", Text)], "no controller depends on it"),
    FlagGroup(NoEffect, &[("vmodule", Text)], "it names Go files; RUST_LOG filters shoal's log by module"),
    FlagGroup(
        Refused(&["false"]),
        &[("enable-leader-migration", Switch)],
        "shoal holds no migration Lease; finish the move to a cloud-controller-manager first",
    ),
    FlagGroup(
        Refused(&["false"]),
        &[("enable-hostpath-provisioner", Switch)],
        "shoal has no host-path provisioner; run a CSI driver",
    ),
    FlagGroup(
        Refused(&["false"]),
        &[("disable-http2-serving", Switch)],
        "the secure port serves both HTTP/1.1 and HTTP/2",
    ),
    FlagGroup(
        Refused(&["false"]),
        &[("permit-port-sharing", Switch)],
        "a probe must reach the replica that it is about; give each its own port",
    ),
    FlagGroup(Refused(&[""]), &[("tls-sni-cert-key", Text)], "one certificate serves all names"),
    FlagGroup(Refused(&["leases"]), &[("leader-elect-resource-lock", Text)], "the only lock is a Lease"),
    FlagGroup(
        Refused(&[""]),
        &[("disabled-metrics", Text), ("allow-metric-labels", Text), ("allow-metric-labels-manifest", Text)],
        "shoal serves all its metrics; drop series where they are scraped",
    ),
    FlagGroup(
        Refused(&["false"]),
        &[("log-json-split-stream", Switch), ("log-text-split-stream", Switch)],
        "the whole log goes to standard error",
    ),
];

/// Those that were given, each with its last value.
pub struct UnusedFlags(Vec<(&'static FlagGroup, &'static str, String)>);

impl UnusedFlags {
    /// Fails on the first flag that is refused, and logs a warning for those that have no effect.
    pub fn validate(&self) -> Result<()> {
        for (FlagGroup(handling, _, reason), name, value) in &self.0 {
            match handling {
                NoEffect => warn!("--{name} has no effect; {reason}"),
                Refused(harmless) if harmless.contains(&value.as_str()) => {}
                Refused(_) => bail!("--{name}={value:?} is refused; {reason}"),
            }
        }
        Ok(())
    }
}

fn flags() -> impl Iterator<Item = (&'static FlagGroup, &'static str, ValueType)> {
    GROUPS.iter().flat_map(|group| group.1.iter().map(move |&(name, value)| (group, name, value)))
}

impl clap::Args for UnusedFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(_, name, value)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Append);
            match value {
                Switch => flag
                    .num_args(0..=1)
                    .default_missing_value("true")
                    .value_parser(BoolishValueParser::new().map(|on| on.to_string())),
                Integer => flag
                    .allow_negative_numbers(true)
                    .value_parser(|text: &str| text.parse::<i64>().map(|_| text.to_owned())),
                Time => flag.value_parser(|text: &str| duration(text).map(|_| text.to_owned())),
                Text => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for UnusedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let last = |name| matches.get_many::<String>(name)?.next_back().cloned();
        Ok(Self(flags().filter_map(|(group, name, _)| Some((group, name, last(name)?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
