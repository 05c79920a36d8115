//! Fault injection between a cluster and its controller managers. It serves shoal's own tests, and may change in any
//! release.

mod api_server;
mod balancer;
mod discovery;
mod proxy;
mod tcp;
mod upstream;
mod watch;

pub use self::api_server::ExtraApiServer;
pub use self::balancer::Balancer;
pub use self::discovery::HiddenApis;
pub use self::proxy::{ProxiedRequest, Proxy, ProxyAction};
pub use self::tcp::TcpProxy;
pub use self::watch::WatchEnd;
pub use crate::etcd::EtcdSnapshot;
