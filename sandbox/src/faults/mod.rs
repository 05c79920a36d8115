//! The means to disturb a cluster. They serve shoal's own tests, and may change in any release.

mod discovery;
mod line;
mod proxy;
mod watch;

pub use self::discovery::Hidden;
pub use self::line::Line;
pub use self::proxy::{Call, Fate, Proxy};
pub use self::watch::Cut;
pub use crate::etcd::Snapshot;
