//! What a command writes in KCM's Lease to pass control between KCM and a ring. This is stored data.

use std::time::Duration;

use crate::ids::{KCM_DURATION, RingId};

/// The Lease's duration by default. Members assume that it lasts this long, whichever of them renewed it last.
pub const MIN_DURATION: Duration = KCM_DURATION;
/// The annotation with a ring's own data. A new hold of the Lease must begin without that of the last one.
pub const RECORD: &str = "shoal.dev/record";
/// While the Lease has this annotation, a ring takes it from nobody but [`HAND_OVER`], which removes the annotation.
pub const HANDED_BACK: &str = "shoal.dev/handed-back";
/// The holder that keeps everyone out while KCM stops acting.
pub const HAND_OVER: &str = "hand-over";
/// The holder that keeps everyone out while a ring stops acting.
pub const HAND_BACK: &str = "hand-back";

/// The holder that stands for a ring.
pub fn holder_identity(ring: &RingId) -> String {
    format!("shoal:{ring}")
}
