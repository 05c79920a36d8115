//! The gates of kube-controller-manager that do not change what shoal does.

use super::FeatureError;

/// shoal behaves as if these were on, and refuses to have them off.
pub const ON: &str = "\
    CSIMigrationPortworx CronJobsScheduledAnnotation DRAAdminAccess DRAPrioritizedList
    DynamicResourceAllocation HonorPVReclaimPolicy InPlacePodVerticalScaling JobBackoffLimitPerIndex
    JobManagedBy JobPodReplacementPolicy JobSuccessPolicy LogarithmicScaleDown MultiCIDRServiceAllocator
    OrderedNamespaceDeletion PodDeletionCost PodIndexLabel PodLevelResources PodObservedGenerationTracking
    PreferSameTrafficDistribution RecoverVolumeExpansionFailure SELinuxChangePolicy
    SELinuxMountReadWriteOncePod SeparateTaintEvictionController ServiceTrafficDistribution SidecarContainers
    StatefulSetAutoDeletePVC StatefulSetSemanticRevisionComparison TopologyAwareHints VolumeAttributesClass";

/// shoal behaves as if these were off, and refuses to have them on.
pub const OFF: &str = "\
    AllAlpha CertificateSigningRequestMLDSA CompositePodGroup CoordinatedLeaderElection DRAResourcePoolStatus
    DRAWorkloadResourceClaims EvictionRequestAPI StorageVersionAPI WorkloadWithJob";

/// shoal behaves as if these were on. Nobody is worse off for that, so to have them off only brings a warning.
pub const ALWAYS: &str = "\
    ControllerManagerReleaseLeaderElectionLockOnExit NodeControllerLeaseCircuitBreaker
    PodLevelResourcesFixKubeletQOSClass StaleControllerConsistencyDaemonSet StaleControllerConsistencyHPA
    StaleControllerConsistencyJob StaleControllerConsistencyReplicaSet StaleControllerConsistencyStatefulSet
    TaintTolerationComparisonOperators";

/// Gates for other components, or for machinery that shoal does not share.
pub const UNRELATED: &str = "\
    APIResponseCompression APIServerIdentity APIServerTracing APIServerWebhookAuthenticationToken
    APIServingWithRoutine AggregatedDiscoveryRemoveBetaType AllowDNSOnlyNodeCSR
    AllowInsecureKubeletCertificateSigningRequests AllowOverwriteTerminationGracePeriodSeconds
    AllowParsingUserUIDFromCertAuth AllowServiceExternalIPs AllowServiceLBStatusOnNonLB
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AnyVolumeDataSource AtomicFIFO
    AtomicWriteVolumeUserFields AuthorizeNodeWithSelectors AuthorizePodWebsocketUpgradeCreatePermission
    AuthorizeWithSelectors BtreeWatchCache CBORServingAndStorage CPUManagerPolicyAlphaOptions
    CPUManagerPolicyBetaOptions CPUManagerPolicyOptions CRDObservedGenerationTracking CRDValidationRatcheting
    CRIListStreaming CSIServiceAccountTokenSecrets CSIVolumeHealth ChangeContainerStatusOnKubeletRestart
    ClearingNominatedNodeNameAfterBinding ClientsAllowCARotation ClientsAllowCBOR ClientsAllowTLSCacheGC
    ClientsPreferCBOR CloudControllerManagerWatchBasedRoutesReconciliation CloudControllerManagerWebhook
    ClusterTrustBundleProjection ComponentSLIs ConcurrentWatchObjectDecode ConsistentListFromCache
    ConsistentListFromCacheSkipTimeoutFallback ConstrainedImpersonation ContainerCheckpoint
    ContainerRestartRules ContainerStopSignals ContextualLogging CrossNamespaceVolumeDataSource
    CustomCPUCFSQuotaPeriod CustomResourceFieldSelectors DRAConsumableCapacity DRADerivedAttributes
    DRADeviceBindingConditions DRADeviceCompatibilityGroups DRAFractionalCapacityRange DRAListTypeAttributes
    DRANodeAllocatableResources DRAOptionalNodeOperations DRAPartitionableDevices DRAPartitionableDevicesType
    DRAResourceClaimDeviceStatus DRAResourceClaimGranularStatusAuthorization DRASchedulerFilterTimeout
    DeclarativeValidation DeclarativeValidationBeta DeclarativeValidationTakeover DefaultPodSysctls
    DetectCacheInconsistency DisableAllocatorDualWrite DisableCPUQuotaWithExclusiveCPUs
    DisableNodeKubeProxyVersion EmptyDirVolumeMode EnvFiles EtcdRangeStream EventedPLEG
    ExcludeAdmissionWebhookVirtualResources ExecProbeTimeout ExtendWebSocketsToKubelet
    ExternalServiceAccountTokenSigner GRPCContainerProbeTLS GangScheduling GitRepoVolumeDriver
    GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority H2CContainerProbe HPAOptimizedSelectorStore
    HostnameOverride HugepageAwareEviction ImageMaximumGCAge ImageVolume ImageVolumeWithDigest
    InOrderInformers InOrderInformersBatchProcess InPlacePodLevelResourcesVerticalScaling
    InPlacePodVerticalScalingAllocatedStatus InPlacePodVerticalScalingExclusiveCPUs
    InPlacePodVerticalScalingExclusiveMemory InPlacePodVerticalScalingInitContainers
    InPlacePodVerticalScalingMemoryBackedVolumes InPlacePodVerticalScalingSchedulerPreemption
    InTreePluginPortworxUnregister InformerResourceVersion InterPodAffinityHostnameFastPath KMSv1
    KubeProxyIPVS KubeProxyNFTablesLocalhostNodePorts KubeletAllocatedPodsEndpoint KubeletCgroupDriverFromCRI
    KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages KubeletFineGrainedAuthz KubeletInUserNamespace
    KubeletPSI KubeletPodResourcesDynamicResources KubeletPodResourcesGet KubeletPodResourcesListUseActivePods
    KubeletRegistrationGetOnExistsOnly KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders
    KubeletTracing ListFromCacheSnapshot LoadBalancerIPMode LocalStorageCapacityIsolationFSQuotaMonitoring
    LoggingAlphaOptions LoggingBetaOptions ManifestBasedAdmissionControlConfig MatchLabelKeysInPodAffinity
    MatchLabelKeysInPodTopologySpread MatchLabelKeysInPodTopologySpreadSelectorMerge MemoryManager MemoryQoS
    MutableCSINodeAllocatableCount MutablePVNodeAffinity MutablePodResourcesForSuspendedJobs
    MutatingAdmissionPolicy NFTablesNetlink NFTablesProxyMode NativeHistograms NodeDeclaredFeatures
    NodeInclusionPolicyInPodTopologySpread NodeLifecycleConditions NodeLogQuery NodeSwap
    NominatedNodeNameForExpectation OpenAPIEnums OpportunisticBatching PLEGOnDemandRelist
    PodAndContainerStatsFromCRI PodGroupPreemptionPolicy PodLevelResourceManagers
    PodLevelResourcesFixDefaulting PodLifecycleSleepAction PodLifecycleSleepActionAllowZero
    PodLogsQuerySplitStreams PodReadyToStartContainersCondition PodSchedulingReadiness
    PodTopologyLabelsAdmission PodsAPI PortForwardWebsockets PreventStaticPodAPIReferences
    ProbeHostPodSecurityStandards ProcMountType QOSReserved RecursiveReadOnlyMounts
    ReduceDefaultCrashLoopBackOffDecay RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation
    RelaxedServiceNameValidation ReloadKubeletClientCAFile ReloadKubeletServerCertificateFile
    RemoteRequestHeaderUID ResilientWatchCacheInitialization ResourceHealthStatus ResourceHealthStatusMessage
    RestartAllContainersOnContainerExits RetryGenerateName RotateKubeletServerCertificate
    RuntimeClassInImageCriApi SELinuxMount SchedulerAsyncAPICalls SchedulerAsyncPreemption
    SchedulerPopFromBackoffQ SchedulerPreQueueingHints SchedulerQueueingHints SeparateCacheWatchRPC
    ServiceAccountNodeAudienceRestriction ServiceAccountTokenJTI ServiceAccountTokenNodeBinding
    ServiceAccountTokenNodeBindingValidation ServiceAccountTokenPodNodeInfo ServiceCIDRStatusFieldWiping
    ShardedListAndWatch SizeBasedListCostEstimate SizeMemoryBackedVolumes StorageCapacityScoring
    StorageNamespaceIndex StorageVersionHash StreamingCollectionEncodingToJSON
    StreamingCollectionEncodingToProtobuf StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks
    StrictIPCIDRValidation StructuredAuthenticationConfiguration
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthenticationConfigurationJWKSMetrics
    StructuredAuthorizationConfiguration SupplementalGroupsPolicy SystemdWatchdog
    TokenRequestServiceAccountUIDValidation TopologyAwareWorkloadScheduling TopologyManagerPolicyAlphaOptions
    TopologyManagerPolicyBetaOptions TopologyManagerPolicyOptions TranslateStreamCloseWebsocketRequests
    UnauthenticatedHTTP2DOSMitigation UnknownVersionInteroperabilityProxy UnlockWhileProcessingFIFO
    UserNamespacesHostNetworkSupport UserNamespacesPodSecurityStandards UserNamespacesSupport
    VolumeBindMountOptions VolumeLimitScaling WatchCacheInitializationPostStartHook
    WatchFromStorageWithoutResourceVersion WatchList WatchListClient WatchListCompression
    WebhookRoundTripLoadBalancing WinDSR WinOverlay WindowsCPUAndMemoryAffinity WindowsGracefulNodeShutdown
    WindowsHostNetwork WorkloadAwarePreemption";

/// Fails if the gate is unknown or asks for something else than shoal does. If it has no effect, says so.
pub fn check(name: &str, on: bool) -> Result<Option<String>, FeatureError> {
    let is_in = |list: &str| list.split_whitespace().any(|gate| gate == name);
    let no_effect = |reason| Ok(Some(format!("--feature-gates={name}={on} has no effect; {reason}")));
    match on {
        _ if is_in(UNRELATED) => no_effect("no controller depends on that gate"),
        true if is_in(ON) || is_in(ALWAYS) => Ok(None),
        false if is_in(ALWAYS) => no_effect("shoal always acts as if it were on"),
        false if is_in(OFF) => Ok(None),
        _ if is_in(ON) || is_in(OFF) || name == "AllBeta" => Err(FeatureError::RefusedGate(name.into(), on)),
        _ => Err(FeatureError::UnknownGate(name.into())),
    }
}
