//! A further API server on a sandbox's etcd, which can fail without closing a connection.

use std::net::SocketAddr;

use parking_lot::Mutex;

use super::TcpProxy;
use crate::error::ActionContext;
use crate::{Port, Process, Result, Sandbox, Signal, free_port};

/// Runs until it is dropped. It has the flags, the certificate and the audit log of the sandbox's own API server.
///
/// The sandbox's clients and nodes never use it, so a test can still see the cluster while this server is ill.
pub struct ExtraApiServer {
    process: Mutex<Option<Process>>,
    etcd_link: TcpProxy,
    port: Port,
}

impl ExtraApiServer {
    /// Starts it, and waits until it is ready.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let etcd_link = TcpProxy::to(sandbox.etcd_address()).await?;
        let server = Self { process: Mutex::default(), etcd_link, port: free_port()? };
        server.restart(sandbox).await?;
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.addr()
    }

    /// Its only way to etcd.
    pub fn etcd_link(&self) -> &TcpProxy {
        &self.etcd_link
    }

    /// Freezes it until the next [`restart`](Self::restart). Its connections neither close nor answer, and new
    /// ones hang.
    pub fn lose_power(&self) -> Result<()> {
        self.process.lock().as_ref().map_or(Ok(()), |process| process.signal(Signal::Stop))
    }

    /// Kills it.
    pub fn stop(&self) {
        self.process.lock().take();
    }

    /// Kills it if it runs, starts it on the same port, and waits until it is ready.
    pub async fn restart(&self, sandbox: &Sandbox) -> Result<()> {
        self.stop();
        let admin =
            kube::Client::try_from(sandbox.admin().config_at(self.address())).during("build a client")?;
        let process = sandbox.launch_api_server(self.etcd_link.address(), &self.port, &admin).await?;
        *self.process.lock() = Some(process);
        Ok(())
    }
}
