//! The trait that every controller implements.

use std::any::Any;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::{Key, Reader, RequestError, Resource, Writer};

/// No change tells that a resource is served again, so a pass that waits for one is retried this often.
const UNSERVED_RETRY: Duration = Duration::from_secs(10);

/// Brings the cluster in line with one key at a time.
///
/// A reconcile is [`observe`](Self::observe), [`plan`](Self::plan), then [`execute`](Self::execute). The
/// runtime sees to the rest: for each key, one reconcile runs at a time in the whole mesh, and it starts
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
    fn observe(&self, _pass: &Pass, _live: &Reader) -> impl Future<Output = Result<Self::Facts, Error>> {
        async { Ok(Self::Facts::default()) }
    }

    /// Decides what to do, from the caches and with no side effect.
    fn plan(&self, pass: &Pass, facts: Self::Facts) -> Result<Self::Plan, Error>;

    /// Carries the plan out. It must not block its thread.
    fn execute(&self, plan: Self::Plan, writer: &Writer) -> impl Future<Output = Result<(), Error>>;
}

pub(crate) type Memory = Arc<dyn Any + Send + Sync>;

/// The inputs of one reconcile, apart from the caches.
#[derive(Clone, Debug)]
pub struct Pass {
    /// What to reconcile. Its object may be gone.
    pub key: Key,
    /// The time. Plans use this and never the clock.
    pub now: Timestamp,
    pub(crate) memory: Option<Memory>,
}

impl Pass {
    /// A pass with no memory, for testing a plan.
    pub fn new(key: Key, now: Timestamp) -> Self {
        Self { key, now, memory: None }
    }

    /// The same pass as if the one before had remembered `memory`.
    pub fn remembering(self, memory: impl Any + Send + Sync) -> Self {
        Self { memory: Some(Arc::new(memory)), ..self }
    }

    /// What the last pass gave to [`Writer::remember`]. It is lost whenever the key moves, so a plan must
    /// be safe without it.
    pub fn memory<T: Any>(&self) -> Option<&T> {
        self.memory.as_deref()?.downcast_ref()
    }
}

/// Why a reconcile failed. Any error converts into one, and is retried with exponential back-off.
pub struct Error {
    source: Box<dyn std::error::Error + Send + Sync>,
    /// The longest back-off; `None` if only a change can help.
    pub(crate) retry_within: Option<Duration>,
}

impl Error {
    /// A failure that a retry may mend.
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

    /// The failure of a pass that would plan from a cache which has lost sight of its objects.
    pub(crate) fn unserved(resource: &Resource) -> Self {
        let version = resource.version();
        Self::new(format!(
            "the API server does not serve {resource} as {version}, so its objects are unknown"
        ))
        .retry_within(UNSERVED_RETRY)
    }

    pub(crate) fn request(&self) -> Option<&RequestError> {
        self.source.downcast_ref()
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
