//! Reads another controller manager's command line, and compares what two of them make their controllers do.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, FromArgMatches, value_parser};
use shoal_actors::KubernetesVersion;
use shoal_controllers::Settings;
use shoal_controllers::features::Gate;
use shoal_operator::internal::{ReplicaFlags, duration};

use super::features::{FeatureFlags, gate_list};
use super::unused::UnusedFlags;
use super::{Args, normalize_flags, settings};

/// The controllers that do nothing, or something else, without a flag that names a file.
const NEED_FILES: [&str; 8] = [
    "certificatesigningrequest-signing-controller",
    "cloud-node-controller",
    "cloud-node-lifecycle-controller",
    "kube-apiserver-serving-clustertrustbundle-publisher-controller",
    "node-route-controller",
    "root-ca-certificate-publisher-controller",
    "service-lb-controller",
    "serviceaccount-token-controller",
];
/// These are compared by their effect: which controllers run, the nodes' ranges, and the root CA's content.
const COMPARED_BY_EFFECT: [&str; 11] = [
    "allocate-node-cidrs",
    "cidr-allocator-type",
    "cloud-config",
    "cloud-provider",
    "cluster-cidr",
    "configure-cloud-routes",
    "node-cidr-mask-size",
    "node-cidr-mask-size-ipv4",
    "node-cidr-mask-size-ipv6",
    "root-ca-file",
    "service-cluster-ip-range",
];
const FEATURES: [&str; 2] = ["emulated-version", "feature-gates"];
const ELECTION: [&str; 3] = ["leader-elect", "leader-elect-resource-name", "leader-elect-resource-namespace"];

/// A command line of kube-controller-manager or of `shoal run`.
pub struct CommandLine {
    pub flags: ControllerFlags,
    /// The flags that are about the process itself, or that have no effect in shoal.
    pub others: Vec<String>,
    /// Why shoal would not start with it.
    pub refusal: Option<String>,
}

/// The flags that enable or tune controllers, by their names without dashes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ControllerFlags(pub BTreeMap<String, String>);

/// A setting in which two managers differ, with the value of each.
#[derive(Debug, PartialEq)]
pub struct Difference {
    pub flag: String,
    pub values: [String; 2],
}

pub(super) fn command<A: clap::Args>() -> Command {
    A::augment_args(Command::new("run").no_binary_name(true))
}

pub(super) fn matches(command: Command, words: impl IntoIterator<Item = String>) -> Result<ArgMatches> {
    let parsed = command.try_get_matches_from(normalize_flags(words.into_iter().map(Into::into)));
    // The rest of clap's message is the usage of a command that the user did not type.
    let cause =
        |text: String| text.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned();
    parsed.map_err(|error| anyhow!(cause(error.to_string())))
}

pub(super) fn raw(matches: &ArgMatches, arg: &Arg) -> String {
    let values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
    Vec::from_iter(values.map(|value| value.to_string_lossy())).join(",")
}

fn names_file(arg: &Arg) -> bool {
    arg.get_value_names().is_some_and(|names| names == ["FILE"])
}

impl CommandLine {
    pub fn parse(words: impl IntoIterator<Item = String>) -> Result<Self> {
        let process = command::<ReplicaFlags>();
        let is_of_process = |arg: &Arg| process.get_arguments().any(|it| it.get_id() == arg.get_id());
        // In a pod's spec these may still be `$(VARIABLE)`.
        let lenient =
            |arg: Arg| if is_of_process(&arg) { arg.value_parser(value_parser!(String)) } else { arg };
        let command = command::<Args>().mut_args(lenient);
        let matches = matches(command.clone(), words)?;
        let (mut flags, mut others) = (ControllerFlags::default(), Vec::new());
        let is_given =
            |arg: &&Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        for (arg, name) in
            command.get_arguments().filter(is_given).filter_map(|arg| Some((arg, arg.get_long()?)))
        {
            if is_of_process(arg) || arg.is_hide_set() {
                others.push(format!("--{name}"));
            } else if !FEATURES.contains(&name) {
                flags.0.insert(name.into(), raw(&matches, arg));
            }
        }
        let refusal = FeatureFlags::from_arg_matches(&matches)?.resolve().and_then(|(gates, _)| {
            // Only the gates that change what shoal does are carried over.
            let values = [gates.emulated().map(|it| it.to_string()).unwrap_or_default(), gate_list(gates)];
            let given = FEATURES.into_iter().zip(values).filter(|(_, value)| !value.is_empty());
            flags.0.extend(given.map(|(name, value)| (name.into(), value)));
            UnusedFlags::from_arg_matches(&matches)?.validate()
        });
        Ok(Self { flags, others, refusal: refusal.err().map(|error| error.to_string()) })
    }
}

impl ControllerFlags {
    pub fn words(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(name, value)| format!("--{name}={value}"))
    }

    pub fn args(&self) -> Result<Args> {
        Ok(Args::from_arg_matches(&matches(command::<Args>(), self.words())?)?)
    }

    /// Whether it acts only while it holds KCM's Lease.
    pub fn leader_elects(&self) -> Result<bool> {
        Ok(self.args()?.election.leader_elect)
    }

    /// The controllers that run in a cluster of that version.
    pub fn controllers(&self, cluster: KubernetesVersion) -> Result<BTreeSet<&'static str>> {
        Ok(self.args()?.list_controllers(cluster)?.iter().filter(|it| it.enabled).map(|it| it.name).collect())
    }

    /// Each flag that names a file, and that file.
    pub fn files(&self) -> BTreeMap<String, String> {
        let command = command::<settings::Flags>();
        let given = |arg: &Arg| self.0.get_key_value(arg.get_long()?).filter(|(_, file)| !file.is_empty());
        let files = command.get_arguments().filter(|arg| names_file(arg)).filter_map(given);
        files.map(|(name, file)| (name.clone(), file.clone())).collect()
    }

    /// The same flags for a machine that lacks their files, and the controllers that are off for that reason.
    pub fn without_files(&self, cluster: KubernetesVersion) -> Result<(Self, Vec<&'static str>)> {
        let (off, on): (Vec<_>, Vec<_>) =
            self.controllers(cluster)?.into_iter().partition(|it| NEED_FILES.contains(it));
        let (mut flags, files) = (self.clone(), self.files());
        flags.0.retain(|name, _| !files.contains_key(name) && name != "cloud-provider");
        flags.0.insert("controllers".into(), on.join(","));
        Ok((flags, off))
    }

    /// Compares all that changes a controller's decisions. Of files, it compares only whether there is one.
    pub fn differences(&self, other: &Self, cluster: KubernetesVersion) -> Result<Vec<Difference>> {
        let (ours, theirs) = (self.settings(cluster)?, other.settings(cluster)?);
        let differs = |(flag, value): (String, String)| {
            let values = [value, theirs.get(&flag)?.clone()];
            (!is_same(&values)).then_some(Difference { flag, values })
        };
        Ok(ours.into_iter().filter_map(differs).collect())
    }

    fn settings(&self, cluster: KubernetesVersion) -> Result<BTreeMap<String, String>> {
        let (all, tuning) = (command::<Args>(), command::<settings::Flags>());
        let election =
            all.get_arguments().filter(|arg| arg.get_long().is_some_and(|it| ELECTION.contains(&it)));
        let matches = matches(all.clone(), self.words())?;
        let mut settings = self.args()?.settings.shared(&Settings::default())?;
        let features = self.args()?.features(cluster)?;
        settings.insert("--emulated-version".into(), format!("v{}", features.version()));
        settings.extend(
            Gate::ALL
                .iter()
                .map(|gate| (format!("the gate {}", gate.name()), features.has(*gate).to_string())),
        );
        for arg in tuning.get_arguments().chain(election) {
            let Some(name) = arg.get_long().filter(|name| !COMPARED_BY_EFFECT.contains(name)) else {
                continue;
            };
            let value = match raw(&matches, arg) {
                value if value.is_empty() => "not set".into(),
                _ if names_file(arg) => "set".into(),
                value => value,
            };
            settings.insert(format!("--{name}"), value);
        }
        Ok(settings)
    }
}

/// Whether two spellings mean one value, as `5m` and `5m0s` do.
fn is_same([first, second]: &[String; 2]) -> bool {
    let number = |text: &str| text.parse().ok().or(duration(text).ok().map(|it| it.as_secs_f64()));
    first.eq_ignore_ascii_case(second) || number(first).is_some_and(|it| Some(it) == number(second))
}

#[cfg(test)]
mod tests {
    use shoal_controllers::features::BASELINE;

    use super::*;

    fn parse(line: &str) -> Result<CommandLine> {
        CommandLine::parse(line.split_whitespace().map(Into::into))
    }

    #[test]
    fn a_command_line_is_split_by_what_its_flags_are_about() -> Result<()> {
        let line = parse(
            "--kubeconfig /a -v=2 --advertise-address=$(POD_IP) --profiling=false --controllers=* --controllers=-job \
             --allocate_node_cidrs --cluster-cidr 10.0.0.0/16 --root-ca-file=/b --cluster-signing-cert-file=",
        )?;
        let expected = "--allocate-node-cidrs=true --cluster-cidr=10.0.0.0/16 --cluster-signing-cert-file= \
                        --controllers=*,-job --root-ca-file=/b";
        assert_eq!(Vec::from_iter(line.flags.words()).join(" "), expected);
        assert_eq!(line.others, ["--kubeconfig", "--advertise-address", "--v", "--profiling"]);
        assert_eq!((line.refusal, line.flags.files()), (None, [("root-ca-file".into(), "/b".into())].into()));
        let (flags, off) = line.flags.without_files(BASELINE)?;
        assert_eq!(off, ["root-ca-certificate-publisher-controller"]);
        assert_eq!(flags.controllers(BASELINE)?.len() + 1, line.flags.controllers(BASELINE)?.len());

        for flag in ["--enable-hostpath-provisioner", "--feature-gates=AllAlpha=true"] {
            assert!(parse(flag)?.refusal.is_some_and(|it| it.contains("is refused")), "{flag}");
        }
        assert!(parse("--no-such-flag").is_err_and(|it| it.to_string().contains("--no-such-flag")));
        Ok(())
    }

    #[test]
    fn only_flags_with_another_effect_differ() -> Result<()> {
        let ranges = |more| format!("--allocate-node-cidrs --cluster-cidr=10.0.0.0/16 {more}");
        let cases = [
            ("--node-monitor-grace-period=0m50s --node-eviction-rate=0.10", "", ""),
            ("--node-monitor-grace-period=40s", "", "--node-monitor-grace-period: 40s, 50s"),
            ("--concurrent-job-syncs=9 --cloud-provider=external --cluster-cidr=10.0.0.0/16", "", ""),
            ("--service-account-private-key-file=/a", "--service-account-private-key-file=/b", ""),
            ("--service-account-private-key-file=/a", "", "--service-account-private-key-file: set, not set"),
            ("--feature-gates=NodeSwap=true,DRADeviceTaints=false --emulated-version=kube=1.34", "", ""),
            ("--feature-gates=HPAGeneration=true", "", "the gate HPAGeneration: true, false"),
            ("--leader-elect=false", "", "--leader-elect: false, true"),
            (&ranges("--node-cidr-mask-size-ipv4=24"), &ranges(""), ""),
            (&ranges("--node-cidr-mask-size=25"), &ranges(""), "--node-cidr-mask-size: [25], [24]"),
        ];
        for (first, second, expected) in cases {
            let found = parse(first)?.flags.differences(&parse(second)?.flags, BASELINE)?;
            let found =
                String::from_iter(found.iter().map(|it| format!("{}: {}", it.flag, it.values.join(", "))));
            assert_eq!(found, expected, "{first}");
        }
        Ok(())
    }
}
