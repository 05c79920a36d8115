//! `--feature-gates`, checked gate by gate against those of kube-controller-manager 1.34.

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

/// Gates that change what kube-controller-manager does, and that shoal behaves as if they were on.
const ON: &str = "\
    CSIMigrationPortworx CronJobsScheduledAnnotation DRAAdminAccess DRAPrioritizedList
    DynamicResourceAllocation HonorPVReclaimPolicy InPlacePodVerticalScaling JobBackoffLimitPerIndex
    JobManagedBy JobPodReplacementPolicy JobSuccessPolicy LogarithmicScaleDown MultiCIDRServiceAllocator
    OrderedNamespaceDeletion PodDeletionCost PodIndexLabel PodLevelResources PodObservedGenerationTracking
    PreferSameTrafficDistribution RecoverVolumeExpansionFailure SELinuxChangePolicy
    SELinuxMountReadWriteOncePod SeparateTaintEvictionController ServiceTrafficDistribution
    SidecarContainers StatefulSetAutoDeletePVC StatefulSetSemanticRevisionComparison TopologyAwareHints
    VolumeAttributesClass";

/// Gates that change what kube-controller-manager does, and that shoal behaves as if they were off.
const OFF: &str = "\
    AllAlpha ClusterTrustBundle ComponentFlagz ComponentStatusz CoordinatedLeaderElection DRADeviceTaints
    DRAExtendedResource DeploymentReplicaSetTerminatingReplicas HPAConfigurableTolerance
    MaxUnavailableStatefulSet PodCertificateRequest StorageVersionAPI StorageVersionMigrator";

/// Gates for other components, or for machinery that shoal does not share.
const UNRELATED: &str = "\
    APIResponseCompression APIServerIdentity APIServerTracing APIServingWithRoutine
    AggregatedDiscoveryRemoveBetaType AllowDNSOnlyNodeCSR AllowInsecureKubeletCertificateSigningRequests
    AllowOverwriteTerminationGracePeriodSeconds AllowParsingUserUIDFromCertAuth AllowServiceLBStatusOnNonLB
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AnyVolumeDataSource
    AuthorizeNodeWithSelectors AuthorizeWithSelectors BtreeWatchCache CBORServingAndStorage
    CPUManagerPolicyAlphaOptions CPUManagerPolicyBetaOptions CPUManagerPolicyOptions CRDValidationRatcheting
    CSIVolumeHealth ClearingNominatedNodeNameAfterBinding ClientsAllowCBOR ClientsPreferCBOR
    CloudControllerManagerWebhook ClusterTrustBundleProjection ComponentSLIs ConcurrentWatchObjectDecode
    ConsistentListFromCache ContainerCheckpoint ContainerRestartRules ContainerStopSignals ContextualLogging
    CrossNamespaceVolumeDataSource CustomCPUCFSQuotaPeriod CustomResourceFieldSelectors
    DRAConsumableCapacity DRADeviceBindingConditions DRAPartitionableDevices DRAResourceClaimDeviceStatus
    DRASchedulerFilterTimeout DeclarativeValidation DeclarativeValidationTakeover DetectCacheInconsistency
    DisableAllocatorDualWrite DisableCPUQuotaWithExclusiveCPUs DisableNodeKubeProxyVersion EnvFiles
    EventedPLEG ExecProbeTimeout ExternalServiceAccountTokenSigner GitRepoVolumeDriver GracefulNodeShutdown
    GracefulNodeShutdownBasedOnPodPriority HPAScaleToZero HostnameOverride ImageMaximumGCAge ImageVolume
    InOrderInformers InPlacePodVerticalScalingAllocatedStatus InPlacePodVerticalScalingExclusiveCPUs
    InPlacePodVerticalScalingExclusiveMemory InTreePluginPortworxUnregister InformerResourceVersion KMSv1
    KubeletCgroupDriverFromCRI KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages
    KubeletFineGrainedAuthz KubeletInUserNamespace KubeletPSI KubeletPodResourcesDynamicResources
    KubeletPodResourcesGet KubeletPodResourcesListUseActivePods KubeletRegistrationGetOnExistsOnly
    KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders KubeletTracing
    ListFromCacheSnapshot LoadBalancerIPMode LocalStorageCapacityIsolationFSQuotaMonitoring
    LoggingAlphaOptions LoggingBetaOptions MatchLabelKeysInPodAffinity MatchLabelKeysInPodTopologySpread
    MatchLabelKeysInPodTopologySpreadSelectorMerge MemoryManager MemoryQoS MutableCSINodeAllocatableCount
    MutatingAdmissionPolicy NFTablesProxyMode NodeInclusionPolicyInPodTopologySpread NodeLogQuery NodeSwap
    NominatedNodeNameForExpectation OpenAPIEnums PodAndContainerStatsFromCRI PodLifecycleSleepAction
    PodLifecycleSleepActionAllowZero PodLogsQuerySplitStreams PodReadyToStartContainersCondition
    PodSchedulingReadiness PodTopologyLabelsAdmission PortForwardWebsockets PreventStaticPodAPIReferences
    ProbeHostPodSecurityStandards ProcMountType QOSReserved RecursiveReadOnlyMounts
    ReduceDefaultCrashLoopBackOffDecay RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation
    RelaxedServiceNameValidation ReloadKubeletServerCertificateFile RemoteRequestHeaderUID
    ResilientWatchCacheInitialization ResourceHealthStatus RetryGenerateName RotateKubeletServerCertificate
    RuntimeClassInImageCriApi SELinuxMount SchedulerAsyncAPICalls SchedulerAsyncPreemption
    SchedulerPopFromBackoffQ SchedulerQueueingHints SeparateCacheWatchRPC
    ServiceAccountNodeAudienceRestriction ServiceAccountTokenJTI ServiceAccountTokenNodeBinding
    ServiceAccountTokenNodeBindingValidation ServiceAccountTokenPodNodeInfo SizeBasedListCostEstimate
    SizeMemoryBackedVolumes StorageCapacityScoring StorageNamespaceIndex StorageVersionHash
    StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf StrictCostEnforcementForVAP
    StrictCostEnforcementForWebhooks StrictIPCIDRValidation StructuredAuthenticationConfiguration
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthorizationConfiguration
    SupplementalGroupsPolicy SystemdWatchdog TokenRequestServiceAccountUIDValidation
    TopologyManagerPolicyAlphaOptions TopologyManagerPolicyBetaOptions TopologyManagerPolicyOptions
    TranslateStreamCloseWebsocketRequests UnauthenticatedHTTP2DOSMitigation
    UnknownVersionInteroperabilityProxy UserNamespacesPodSecurityStandards UserNamespacesSupport
    WatchCacheInitializationPostStartHook WatchFromStorageWithoutResourceVersion WatchList WatchListClient
    WinDSR WinOverlay WindowsCPUAndMemoryAffinity WindowsGracefulNodeShutdown WindowsHostNetwork";

/// Fails on a gate that is unknown, or that asks for something else than shoal does. Of two values for one
/// gate, the last counts.
pub fn validate(entries: &[String]) -> Result<()> {
    let mut gates = std::collections::BTreeMap::new();
    for entry in entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty()) {
        let parsed =
            entry.split_once('=').and_then(|(name, value)| Some((name.trim(), switch(value.trim())?)));
        let (name, on) =
            parsed.with_context(|| format!("--feature-gates: {entry:?} is not NAME=true or NAME=false"))?;
        gates.insert(name.strip_prefix("kube:").unwrap_or(name), on);
    }
    for (name, on) in gates {
        let is_in = |list: &str| list.split_whitespace().any(|gate| gate == name);
        if is_in(UNRELATED) {
            warn!("--feature-gates={name}={on} has no effect; no controller depends on that gate");
        } else if is_in(ON) || is_in(OFF) || name == "AllBeta" {
            ensure!(
                is_in(if on { ON } else { OFF }),
                "--feature-gates={name}={on} is refused; shoal's controllers act as with the gates' defaults in \
                 1.34, so drop it, or leave the controllers that it concerns to kube-controller-manager"
            );
        } else {
            bail!("--feature-gates: kube-controller-manager 1.34 has no gate {name:?}; drop it");
        }
    }
    Ok(())
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
