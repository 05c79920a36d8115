//! kube-controller-manager's names for its controllers, and the meaning of `--controllers`.

use shoal_actors::ControllerDefinition;

use self::EnabledWhen::*;
use crate::features::{Features, Gate};

/// When kube-controller-manager runs a controller.
#[derive(Clone, Copy, Debug, PartialEq)]
enum EnabledWhen {
    /// Unless it is switched off.
    Always,
    /// If this flag gives it something to do.
    Flagged(&'static str),
    /// Only if `--controllers` names it.
    Named,
    /// While this feature gate is on.
    Gated(Gate),
    /// Only with this feature gate, which is off by default. shoal does not have the controller.
    Unsupported(&'static str),
}

/// Name, older alias, and when it runs.
const KCM: &[(&str, Option<&str>, EnabledWhen)] = &[
    ("bootstrap-signer-controller", Some("bootstrapsigner"), Named),
    ("certificatesigningrequest-approving-controller", Some("csrapproving"), Always),
    ("certificatesigningrequest-cleaner-controller", Some("csrcleaner"), Always),
    (
        "certificatesigningrequest-signing-controller",
        Some("csrsigning"),
        Flagged("--cluster-signing-cert-file"),
    ),
    // This one is cloud-controller-manager's.
    ("cloud-node-controller", Some("cloud-node"), Flagged("--cloud-provider")),
    ("cloud-node-lifecycle-controller", Some("cloud-node-lifecycle"), Flagged("--cloud-provider")),
    ("clusterrole-aggregation-controller", Some("clusterrole-aggregation"), Always),
    ("cronjob-controller", Some("cronjob"), Always),
    ("daemonset-controller", Some("daemonset"), Always),
    ("deployment-controller", Some("deployment"), Always),
    ("device-taint-eviction-controller", None, Gated(Gate::DRADeviceTaints)),
    ("disruption-controller", Some("disruption"), Always),
    ("endpoints-controller", Some("endpoint"), Always),
    ("endpointslice-controller", Some("endpointslice"), Always),
    ("endpointslice-mirroring-controller", Some("endpointslicemirroring"), Always),
    ("ephemeral-volume-controller", Some("ephemeral-volume"), Always),
    ("garbage-collector-controller", Some("garbagecollector"), Always),
    ("horizontal-pod-autoscaler-controller", Some("horizontalpodautoscaling"), Always),
    ("job-controller", Some("job"), Always),
    ("kube-apiserver-serving-clustertrustbundle-publisher-controller", None, Gated(Gate::ClusterTrustBundle)),
    ("legacy-serviceaccount-token-cleaner-controller", Some("legacy-service-account-token-cleaner"), Always),
    ("namespace-controller", Some("namespace"), Always),
    ("node-ipam-controller", Some("nodeipam"), Flagged("--allocate-node-cidrs")),
    ("node-lifecycle-controller", Some("nodelifecycle"), Always),
    ("node-route-controller", Some("route"), Flagged("--cloud-provider and --configure-cloud-routes")),
    ("persistentvolume-attach-detach-controller", Some("attachdetach"), Always),
    ("persistentvolume-binder-controller", Some("persistentvolume-binder"), Always),
    ("persistentvolume-expander-controller", Some("persistentvolume-expander"), Always),
    ("persistentvolume-protection-controller", Some("pv-protection"), Always),
    ("persistentvolumeclaim-protection-controller", Some("pvc-protection"), Always),
    ("pod-garbage-collector-controller", Some("podgc"), Always),
    ("podcertificaterequest-cleaner-controller", None, Gated(Gate::PodCertificateRequest)),
    ("podgroup-protection-controller", None, Gated(Gate::GenericWorkload)),
    ("replicaset-controller", Some("replicaset"), Always),
    ("replicationcontroller-controller", Some("replicationcontroller"), Always),
    ("resourceclaim-controller", Some("resource-claim-controller"), Always),
    ("resourcepoolstatusrequest-controller", None, Unsupported("DRAResourcePoolStatus")),
    ("resourcequota-controller", Some("resourcequota"), Always),
    ("root-ca-certificate-publisher-controller", Some("root-ca-cert-publisher"), Always),
    ("selinux-warning-controller", None, Named),
    ("service-cidr-controller", None, Always),
    ("service-lb-controller", Some("service"), Flagged("--cloud-provider")),
    ("serviceaccount-controller", Some("serviceaccount"), Always),
    (
        "serviceaccount-token-controller",
        Some("serviceaccount-token"),
        Flagged("--service-account-private-key-file"),
    ),
    ("statefulset-controller", Some("statefulset"), Always),
    ("storage-version-migrator-controller", Some("svm"), Gated(Gate::StorageVersionMigrator)),
    (
        "storageversion-garbage-collector-controller",
        Some("storage-version-gc"),
        Unsupported("StorageVersionAPI"),
    ),
    ("taint-eviction-controller", None, Always),
    ("token-cleaner-controller", Some("tokencleaner"), Named),
    ("ttl-after-finished-controller", Some("ttl-after-finished"), Always),
    ("ttl-controller", Some("ttl"), Always),
    ("validatingadmissionpolicy-status-controller", None, Always),
    ("volumeattributesclass-protection-controller", None, Always),
];

/// The feature gate without which a controller does not run.
pub(crate) fn gate_of(controller: &str) -> Option<Gate> {
    KCM.iter().find_map(|(name, _, runs)| match runs {
        Gated(gate) if *name == controller => Some(*gate),
        _ => None,
    })
}

/// The controllers that a `--controllers` list asks for.
#[non_exhaustive]
pub struct Selection {
    /// Those to run. One that is behind a feature gate waits until that is on.
    pub controllers: Vec<ControllerDefinition>,
    /// Those that kube-controller-manager runs by default, and that shoal lacks or was told to leave off.
    pub unserved: Vec<&'static str>,
    /// Those that it was told to leave off, and that count as unserved while their gate is on.
    #[doc(hidden)]
    pub unserved_if: Vec<(&'static str, Gate)>,
}

/// Why a `--controllers` list cannot be honoured.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectionError {
    /// No controller has that name.
    #[error("there is no controller {name:?}; choose from {}", known.join(", "))]
    Unknown {
        /// The name.
        name: String,
        /// The names that would work.
        known: Vec<&'static str>,
    },
    /// kube-controller-manager has it, and shoal does not.
    #[error("shoal cannot run {0}; take it out of --controllers, and run it in kube-controller-manager")]
    Unavailable(&'static str),
    /// It needs a flag that was not given, or that shoal does not have.
    #[error(
        "{name} runs only with {flag}; pass that if `shoal run --help` lists it, or take it out of --controllers"
    )]
    NeedsFlag {
        /// The controller.
        name: &'static str,
        /// Its flag.
        flag: &'static str,
    },
    /// It is behind a feature gate that is off by default.
    #[error("shoal does not have {name}, which needs the feature gate {gate}; take it out of --controllers")]
    Gated {
        /// The controller.
        name: &'static str,
        /// Its gate.
        gate: &'static str,
    },
    /// Nothing would run.
    #[error("--controllers selects nothing; name a controller, or add `*`")]
    Empty,
}

/// Picks from `available` as kube-controller-manager does: `*` is all that are on by default, `name` adds
/// one and `-name` removes one. Of two entries for one controller, the first counts.
pub fn select(
    available: Vec<ControllerDefinition>,
    list: &[impl AsRef<str>],
) -> Result<Selection, SelectionError> {
    let known: Vec<_> = available.iter().map(ControllerDefinition::name).collect();
    let chosen = choose(&known, list)?;
    let controllers: Vec<_> = available.into_iter().filter(|it| chosen.contains(&it.name())).collect();
    if controllers.is_empty() {
        return Err(SelectionError::Empty);
    }
    let by_default = KCM.iter().filter(|(.., runs)| *runs == Always).map(|(name, ..)| *name);
    let left_off = KCM.iter().map(|(name, ..)| *name).filter(|name| !chosen.contains(name));
    let unserved_if = left_off.filter_map(|name| Some((name, gate_of(name)?))).collect();
    Ok(Selection {
        controllers,
        unserved: by_default.filter(|name| !chosen.contains(name)).collect(),
        unserved_if,
    })
}

/// A controller, and whether a `--controllers` list enables it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listing {
    /// Its name.
    pub name: &'static str,
    /// Its older name.
    pub alias: Option<&'static str>,
    /// Whether it runs.
    pub enabled: bool,
    /// Why not.
    pub reason: Option<String>,
    /// Whether the list selects it, so that it runs in the versions in which its feature gate is on.
    #[doc(hidden)]
    pub selected: bool,
}

/// Lists all of kube-controller-manager's controllers, and whether [`select`] would run each in Kubernetes 1.34. For
/// one that needs a flag of its own, `has_flag` is called with its name.
pub fn list_controllers(
    has_flag: impl Fn(&str) -> bool,
    list: &[impl AsRef<str>],
) -> Result<Vec<Listing>, SelectionError> {
    list_controllers_with(Features::default(), has_flag, list)
}

/// Like [`list_controllers`], for any version and feature gates.
#[doc(hidden)]
pub fn list_controllers_with(
    features: Features,
    has_flag: impl Fn(&str) -> bool,
    list: &[impl AsRef<str>],
) -> Result<Vec<Listing>, SelectionError> {
    let mut known: Vec<_> = crate::all(&Default::default()).iter().map(ControllerDefinition::name).collect();
    known.extend(
        KCM.iter().filter(|(name, _, runs)| matches!(runs, Flagged(_)) && has_flag(name)).map(|it| it.0),
    );
    let chosen = choose(&known, list)?;
    let describe = |&(name, alias, runs): &(&'static str, _, EnabledWhen)| {
        let reason = match (runs, known.contains(&name)) {
            (Gated(gate), _) if !features.has(gate) => {
                let since =
                    gate.default_since().map(|since| format!(", which is on by default from {since}"));
                Some(format!("needs the feature gate {}{}", gate.name(), since.unwrap_or_default()))
            }
            _ if chosen.contains(&name) => None,
            (Unsupported(gate), _) => Some(format!("not in shoal; behind the feature gate {gate}")),
            (Flagged(flag), false) => Some(format!("needs {flag}")),
            (_, false) => Some("not in shoal".into()),
            (Named, true) => Some("runs only if --controllers names it".into()),
            (_, true) => Some("switched off".into()),
        };
        Listing { name, alias, enabled: reason.is_none(), reason, selected: chosen.contains(&name) }
    };
    Ok(KCM.iter().map(describe).collect())
}

/// Each older name of a controller, with its present one.
#[doc(hidden)]
pub fn aliases() -> Vec<(&'static str, &'static str)> {
    KCM.iter().filter_map(|&(name, alias, _)| Some((alias?, name))).collect()
}

/// Those of `known` that the list enables.
fn choose(known: &[&'static str], list: &[impl AsRef<str>]) -> Result<Vec<&'static str>, SelectionError> {
    let (mut star, mut named) = (false, Vec::new());
    for entry in
        list.iter().map(|entry| entry.as_ref().trim().trim_matches('"')).filter(|entry| !entry.is_empty())
    {
        if entry == "*" {
            star = true;
            continue;
        }
        let (wanted, on) = entry.strip_prefix('-').map_or((entry, true), |rest| (rest, false));
        let Some(&(name, _, runs)) =
            KCM.iter().find(|(name, alias, _)| *name == wanted || *alias == Some(wanted))
        else {
            return Err(SelectionError::Unknown { name: wanted.into(), known: known.into() });
        };
        match runs {
            Unsupported(gate) if on => return Err(SelectionError::Gated { name, gate }),
            Flagged(flag) if on && !known.contains(&name) => {
                return Err(SelectionError::NeedsFlag { name, flag });
            }
            _ if on && !known.contains(&name) => return Err(SelectionError::Unavailable(name)),
            _ => named.push((name, on)),
        }
    }
    let is_on = |name: &str| match named.iter().find(|(candidate, _)| *candidate == name) {
        Some((_, on)) => *on,
        None => star && !KCM.iter().any(|(candidate, _, runs)| *candidate == name && *runs == Named),
    };
    Ok(known.iter().copied().filter(|name| is_on(name)).collect())
}

#[cfg(test)]
mod tests {
    use shoal_actors::{Controller, Error, ReconcileRequest, Writer};

    use super::*;

    struct Idle;

    impl Controller for Idle {
        type Facts = ();
        type Plan = ();

        fn plan(&self, _: &ReconcileRequest, (): ()) -> Result<(), Error> {
            Ok(())
        }

        async fn execute(&self, (): (), _: &Writer) -> Result<(), Error> {
            Ok(())
        }
    }

    fn choose(list: &str) -> Result<Selection, SelectionError> {
        let names = ["job-controller", "ttl-controller", "token-cleaner-controller"];
        select(
            names.map(|name| ControllerDefinition::new(name, |_| Idle)).into(),
            &list.split(',').collect::<Vec<_>>(),
        )
    }

    #[test]
    fn lists_mean_what_they_mean_to_kcm() {
        let cases = [
            ("*", "job ttl"),
            ("*,tokencleaner", "job ttl token-cleaner"),
            ("-job, *", "ttl"),
            ("ttl-controller", "ttl"),
            ("*,-ttl,ttl", "job"),
            ("*,-cronjob,-svm,", "job ttl"),
        ];
        for (list, expected) in cases {
            let chosen = choose(list).unwrap().controllers;
            let names: Vec<_> = chosen.iter().map(|it| it.name().trim_end_matches("-controller")).collect();
            assert_eq!(names.join(" "), expected, "{list}");
        }
    }

    #[test]
    fn what_cannot_run_is_refused_by_name() {
        let cases = [
            ("*,jobs", "there is no controller \"jobs\"; choose from job-controller"),
            ("*,-jobs", "there is no controller \"jobs\""),
            ("cronjob", "shoal cannot run cronjob-controller"),
            ("nodeipam", "runs only with --allocate-node-cidrs"),
            ("storage-version-gc", "feature gate StorageVersionAPI"),
            ("-job", "selects nothing"),
        ];
        for (list, expected) in cases {
            let message = choose(list).err().unwrap().to_string();
            assert!(message.contains(expected), "{list}: {message}");
        }
    }

    #[test]
    fn unserved_names_what_is_missing_or_off() {
        let unserved = choose("*,-job").unwrap().unserved;
        assert_eq!(unserved.len(), 35);
        assert!(unserved.contains(&"job-controller") && !unserved.contains(&"ttl-controller"));
    }
}
