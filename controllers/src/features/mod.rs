//! The versions of Kubernetes that shoal knows, and what its controllers do in each.
//!
//! The table of [`Gate`]s is the one source for flags, the list of controllers, plans and the manual. A plan gets its
//! [`Features`] from the flags and from the version in its request, so it stays pure.

#[cfg(test)]
mod drift;
mod other_gates;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use shoal_actors::{KubernetesVersion, ReconcileRequest, Setup};

use self::OnByDefault::{Never, Since};

/// The oldest release that shoal supports.
pub const OLDEST: KubernetesVersion = KubernetesVersion::v1(31);
/// In older clusters too, shoal acts as this release's kube-controller-manager.
pub const BASELINE: KubernetesVersion = KubernetesVersion::v1(34);
/// The newest release that shoal knows.
pub const NEWEST: KubernetesVersion = KubernetesVersion::v1(37);

#[derive(Clone, Copy)]
enum OnByDefault {
    /// From that minor release on.
    Since(u16),
    Never,
}

macro_rules! gates {
    ($($(#[doc = $doc:literal])+ $gate:ident: $default:expr,)*) => {
        /// A feature gate that shoal honours.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Gate {
            $($(#[doc = $doc])+ $gate,)*
        }

        impl Gate {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$gate),*];

            /// Its name in `--feature-gates`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$gate => stringify!($gate),)*
                }
            }

            fn on_by_default(self) -> OnByDefault {
                match self {
                    $(Self::$gate => $default,)*
                }
            }
        }
    };
}

gates! {
    /// Publishes the root CA as a ClusterTrustBundle.
    ClusterTrustBundle: Since(37),
    /// Serves `/flagz`.
    ComponentFlagz: Since(36),
    /// Serves `/statusz`.
    ComponentStatusz: Since(36),
    /// Evicts for the taints of DeviceTaintRules too. 1.34 does so without this gate.
    DRADeviceTaintRules: Since(37),
    /// Evicts the pods of tainted devices.
    DRADeviceTaints: Since(36),
    /// Charges ResourceClaims to quotas of extended resources. It has no effect before 1.35.
    DRAExtendedResource: Since(36),
    /// Counts terminating pods in the status of ReplicaSets and Deployments.
    DeploymentReplicaSetTerminatingReplicas: Since(35),
    /// Keeps a PodGroup until its pods have ended.
    GenericWorkload: Never,
    /// Reads an autoscaler's own tolerance. KCM does so from 1.35, but an older API server stores one only if asked to.
    HPAConfigurableTolerance: Since(34),
    /// Reports the generation that an autoscaler's status is about.
    HPAGeneration: Since(37),
    /// Scales up from 0 only what the autoscaler itself scaled to 0. It has no effect before 1.36.
    HPAScaleToZero: Since(37),
    /// Replaces several pods of a StatefulSet at once. It was on in 1.35.0 to 1.35.3 too.
    MaxUnavailableStatefulSet: Since(37),
    /// Clears the `startTime` of a Job when it is suspended.
    MutableSchedulingDirectivesForSuspendedJobs: Since(36),
    /// Keeps the condition `Unused` on bound claims.
    PersistentVolumeClaimUnusedSinceTime: Since(37),
    /// Deletes old PodCertificateRequests.
    PodCertificateRequest: Since(37),
    /// Carries out a StatefulSet's strategy `Recreate`.
    StatefulSetRecreateStrategy: Never,
    /// Carries out StorageVersionMigrations.
    StorageVersionMigrator: Since(37),
}

impl Gate {
    /// The release from which it is on by default for good.
    pub fn default_since(self) -> Option<KubernetesVersion> {
        match self.on_by_default() {
            Since(minor) => Some(KubernetesVersion::v1(minor)),
            Never => None,
        }
    }

    fn is_default_in(self, version: KubernetesVersion) -> bool {
        let until_reverted = KubernetesVersion::v1(35).patch(0)..=KubernetesVersion::v1(35).patch(3);
        self.default_since().is_some_and(|since| version >= since.patch(0))
            || self == Self::MaxUnavailableStatefulSet && until_reverted.contains(&version)
    }

    fn bit(self) -> u64 {
        1 << self as u32
    }
}

/// Why `--feature-gates` or `--emulated-version` cannot be honoured.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FeatureError {
    /// No release that shoal knows has that gate.
    #[error("--feature-gates: kube-controller-manager {BASELINE} to {NEWEST} has no gate {0:?}; drop it")]
    UnknownGate(String),
    /// shoal cannot act as it asks.
    #[error(
        "--feature-gates={0}={1} is refused; shoal's controllers cannot act so. Drop it, or leave the controllers that \
         it concerns to kube-controller-manager"
    )]
    RefusedGate(String, bool),
    /// shoal does not know that release.
    #[error("--emulated-version={0} is refused; shoal knows Kubernetes {OLDEST} to {NEWEST}")]
    UnknownVersion(KubernetesVersion),
}

/// What `--emulated-version` and `--feature-gates` ask for. The default follows the cluster's version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureGates {
    emulated: Option<KubernetesVersion>,
    on: u64,
    off: u64,
}

impl FeatureGates {
    /// Checks the flags' values, and also returns a warning for each that has no effect.
    pub fn new(
        emulated: Option<KubernetesVersion>,
        given: &BTreeMap<&str, bool>,
    ) -> Result<(Self, Vec<String>), FeatureError> {
        let (mut gates, mut warnings) = (Self { emulated, ..Self::default() }, Vec::new());
        match emulated {
            Some(version) if !(OLDEST..=NEWEST).contains(&version) => {
                return Err(FeatureError::UnknownVersion(version));
            }
            Some(version) if version < BASELINE => warnings.push(format!(
                "--emulated-version={version} counts as {BASELINE}, as a cluster of that version does"
            )),
            _ => {}
        }
        for (&name, &on) in given {
            match Gate::ALL.iter().find(|gate| gate.name() == name) {
                Some(gate) => gates = gates.with(*gate, on),
                None => warnings.extend(other_gates::check(name, on)?),
            }
        }
        Ok((gates, warnings))
    }

    /// The same, with one gate set.
    pub fn with(self, gate: Gate, on: bool) -> Self {
        let (bit, others) = (gate.bit(), !gate.bit());
        let [on, off] =
            if on { [self.on | bit, self.off & others] } else { [self.on & others, self.off | bit] };
        Self { on, off, ..self }
    }

    /// The version that replaces the cluster's.
    pub fn emulated(self) -> Option<KubernetesVersion> {
        self.emulated
    }

    /// The gates that were set, each with its value.
    pub fn given(self) -> impl Iterator<Item = (Gate, bool)> {
        let given = Gate::ALL.iter().filter(move |gate| (self.on | self.off) & gate.bit() != 0);
        given.map(move |gate| (*gate, self.on & gate.bit() != 0))
    }

    /// The features in a cluster of that version.
    pub fn at(self, cluster: KubernetesVersion) -> Features {
        Features { version: self.emulated.unwrap_or(cluster).clamp(BASELINE, NEWEST), gates: self }
    }

    /// The features of one reconcile.
    pub(crate) fn of(self, request: &ReconcileRequest) -> Features {
        self.at(request.kubernetes)
    }

    /// A function that gives the features as they are at the moment, for a mapping.
    pub(crate) fn live(self, setup: &Setup) -> impl Fn() -> Features + Clone + use<> {
        let version = setup.cluster_version();
        move || self.at(version.get())
    }
}

/// What kube-controller-manager does in one version, under some flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    version: KubernetesVersion,
    gates: FeatureGates,
}

impl Default for Features {
    fn default() -> Self {
        FeatureGates::default().at(BASELINE)
    }
}

impl Features {
    /// The release that shoal acts as.
    pub fn version(self) -> KubernetesVersion {
        self.version
    }

    /// Whether that gate is on.
    pub fn has(self, gate: Gate) -> bool {
        self.gates.on & gate.bit() != 0
            || self.gates.off & gate.bit() == 0 && gate.is_default_in(self.version)
    }

    /// Whether the release is `1.MINOR` or later, for a change that came without a gate.
    pub(crate) fn is_at_least(self, minor: u16) -> bool {
        self.version >= KubernetesVersion::v1(minor).patch(0)
    }
}
