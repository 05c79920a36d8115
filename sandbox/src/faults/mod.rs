//! Fault injection between a cluster and its controller managers. It serves shoal's own tests, and may change in any
//! release.

mod discovery;
mod proxy;
mod tcp;
mod watch;

pub use self::discovery::HiddenApis;
pub use self::proxy::{ProxiedRequest, Proxy, ProxyAction};
pub use self::tcp::TcpProxy;
pub use self::watch::WatchEnd;
pub use crate::etcd::EtcdSnapshot;

/// The former name of [`ProxiedRequest`].
#[deprecated(note = "renamed to `ProxiedRequest`")]
pub type Call<'a> = ProxiedRequest<'a>;

/// The former name of [`WatchEnd`].
#[deprecated(note = "renamed to `WatchEnd`")]
pub type Cut = WatchEnd;

/// The former name of [`ProxyAction`].
#[deprecated(note = "renamed to `ProxyAction`")]
pub type Fate = ProxyAction;

/// The former name of [`TcpProxy`].
#[deprecated(note = "renamed to `TcpProxy`")]
pub type Line = TcpProxy;

/// The former name of [`EtcdSnapshot`].
#[deprecated(note = "renamed to `EtcdSnapshot`")]
pub type Snapshot = EtcdSnapshot;
