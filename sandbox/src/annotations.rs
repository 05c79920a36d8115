//! Pod annotations that steer the simulated nodes. A change on a live pod takes effect.
//!
//! Durations read like `500ms`, `2s` or `1h30m`, and count from the pod's start. From a range such as `1s..5s`,
//! each pod draws its own. A value that cannot be read is ignored, and named in the pod's `status.message`.

/// `"false"`: the pod runs, but is not ready.
pub const READY: &str = "sandbox.shoal.dev/ready";

/// A duration: the pod becomes ready only then.
pub const READY_AFTER: &str = "sandbox.shoal.dev/ready-after";

/// `"true"`: the pod stays `Pending` on its node. A pod that already runs does not go back.
pub const PENDING: &str = "sandbox.shoal.dev/pending";

/// A number: the containers exit with it, and the pod ends as `Succeeded` (0) or `Failed`, whatever its
/// `restartPolicy`.
pub const EXIT_CODE: &str = "sandbox.shoal.dev/exit-code";

/// A duration: when the containers exit. `"never"` keeps a Job's pod running.
///
/// The default is 200 ms for a pod with an [`EXIT_CODE`] or a `restartPolicy` other than `Always`.
pub const EXIT_AFTER: &str = "sandbox.shoal.dev/exit-after";

/// A number: each container's `restartCount`.
pub const RESTARTS: &str = "sandbox.shoal.dev/restarts";

/// `"true"`: once deleted, the pod keeps terminating until this annotation is removed.
pub const HOLD_TERMINATION: &str = "sandbox.shoal.dev/hold-termination";
