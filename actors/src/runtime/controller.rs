//! The trait that every controller implements.

use std::any::Any;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::SharedMemory;
use crate::api::RequestError;
use crate::client::{KeyMemory, Reader, Writer};
use crate::object::{Key, KubernetesVersion, Resource};

/// No change tells that a resource is served again, so a reconcile that waits for one is retried this often.
const UNSERVED_RETRY: Duration = Duration::from_secs(10);

/// Brings the cluster in line with one key at a time.
///
/// A reconcile is [`observe`](Self::observe), [`plan`](Self::plan), then [`execute`](Self::execute). The
/// runtime sees to the rest: for each key, one reconcile runs at a time in the whole ring, and it starts
/// only when the controller's caches show all that earlier ones saw and wrote.
///
/// A plan must reach the right result from the objects alone. It is not told what changed, and the
/// process may stop between any two writes.
pub trait Controller: Send + Sync + 'static {
    /// What [`Controller::observe`] learns; `()` if the caches are enough.
    type Facts: Default + Send;

    /// What [`Controller::plan`] decides. It is logged at debug level.
    type Plan: Debug + Send;

    /// Reads what no cache holds, such as metrics or an object's live state.
    fn observe(
        &self,
        _request: &ReconcileRequest,
        _live: &Reader,
    ) -> impl Future<Output = Result<Self::Facts, Error>> {
        async { Ok(Self::Facts::default()) }
    }

    /// Decides what to do, from the caches and with no side effect.
    fn plan(&self, request: &ReconcileRequest, facts: Self::Facts) -> Result<Self::Plan, Error>;

    /// Carries the plan out. It must not block its thread.
    fn execute(&self, plan: Self::Plan, writer: &Writer) -> impl Future<Output = Result<(), Error>>;
}

/// The inputs of one reconcile, apart from the caches. Like controller-runtime's `Request`, it names a key
/// and never an event.
#[derive(Clone, Debug)]
pub struct ReconcileRequest {
    /// What to reconcile. Its object may be gone.
    pub key: Key,
    /// The time. Plans use this and never the clock.
    pub now: Timestamp,
    /// The cluster's version, if the controller [follows](crate::Setup::follows_version) it.
    #[doc(hidden)]
    pub kubernetes: KubernetesVersion,
    pub(crate) memory: Option<KeyMemory>,
    pub(crate) shared: Option<SharedMemory>,
}

impl ReconcileRequest {
    /// A request with no memory, for testing a plan.
    pub fn new(key: Key, now: Timestamp) -> Self {
        Self { key, now, kubernetes: KubernetesVersion::default(), memory: None, shared: None }
    }

    /// The same request, in a cluster of that version.
    #[doc(hidden)]
    pub fn on(self, kubernetes: KubernetesVersion) -> Self {
        Self { kubernetes, ..self }
    }

    /// The same request, as if the last reconcile had remembered `memory`.
    pub fn remembering(self, memory: impl Any + Send + Sync) -> Self {
        Self { memory: Some(Arc::new(memory)), ..self }
    }

    /// What the last reconcile gave to [`Writer::remember`]. It is lost whenever the key moves, so a plan must
    /// be safe without it.
    pub fn memory<T: Any>(&self) -> Option<&T> {
        self.memory.as_deref()?.downcast_ref()
    }

    /// The same request, as if a reconcile had shared `value` that long ago.
    #[doc(hidden)]
    pub fn sharing(self, value: &impl Serialize, age: Duration) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default().into();
        Self { shared: Some(SharedMemory { key: self.key.clone(), json, age }), ..self }
    }

    /// What a reconcile on any replica gave to [`Writer::share`], and at least how long ago. Later reconciles may
    /// have shared more that has not arrived, so a plan must check it against the objects.
    #[doc(hidden)]
    pub fn shared<T: DeserializeOwned>(&self) -> Option<(T, Duration)> {
        let shared = self.shared.as_ref()?;
        Some((serde_json::from_str(&shared.json).ok()?, shared.age))
    }
}

/// Why a reconcile failed. Any error converts into one, and is retried with exponential back-off.
pub struct Error {
    source: Box<dyn std::error::Error + Send + Sync>,
    /// The longest back-off; `None` if only a change can help.
    pub(crate) retry_within: Option<Duration>,
}

impl Error {
    /// A failure that a retry may fix.
    pub fn new(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: cause.into(), retry_within: Some(Duration::MAX) }
    }

    /// Does not retry: the key runs again when something that it watches changes.
    pub fn terminal(self) -> Self {
        Self { retry_within: None, ..self }
    }

    /// Caps the back-off, for a cause whose end no watch would show.
    pub fn retry_within(self, longest: Duration) -> Self {
        Self { retry_within: Some(longest), ..self }
    }

    /// Whether it is [terminal](Self::terminal).
    pub fn is_terminal(&self) -> bool {
        self.retry_within.is_none()
    }

    /// The failure of a reconcile that would plan from the cache of a resource that is not served.
    pub(crate) fn unserved(resource: &Resource) -> Self {
        let version = resource.version();
        Self::new(format!(
            "the API server does not serve {resource} as {version}, so its objects are unknown"
        ))
        .retry_within(UNSERVED_RETRY)
    }

    /// Whether it only shows that the cluster changed during the reconcile.
    pub(crate) fn is_routine(&self) -> bool {
        self.source.downcast_ref().is_some_and(RequestError::is_routine)
    }
}

impl<E: std::error::Error + Send + Sync + 'static> From<E> for Error {
    fn from(cause: E) -> Self {
        Self::new(cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source)?;
        std::iter::successors(self.source.source(), |cause| cause.source())
            .try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
