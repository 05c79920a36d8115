//! A TCP proxy on loopback whose connections can be cut.

use std::net::SocketAddr;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Result, error::ActionContext};

/// Forwards connections to one address, until it is dropped.
pub struct TcpProxy {
    address: SocketAddr,
    cut: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl TcpProxy {
    /// Listens on a free port.
    pub async fn to(target: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.during("listen for a TCP proxy")?;
        let address = listener.local_addr().during("listen for a TCP proxy")?;
        let (cut, is_cut) = watch::channel(false);
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let mut is_cut = is_cut.clone();
                let forward = async move {
                    copy_bidirectional(&mut near, &mut TcpStream::connect(target).await?).await
                };
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = is_cut.wait_for(|cut| *cut) => {}
                        _ = forward => {}
                    }
                });
            }
        });
        Ok(Self { address, cut, _task: task })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// While it is cut, it closes every connection.
    pub fn set_cut(&self, cut: bool) {
        self.cut.send_replace(cut);
    }
}
