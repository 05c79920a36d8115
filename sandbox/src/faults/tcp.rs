//! A TCP proxy on loopback whose connections can be cut, silenced or delayed.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::{Result, error::ActionContext};

/// How many reads may be on their way in one direction. It is large, so that a delay does not limit the rate.
const READS_IN_FLIGHT: usize = 16_384;

/// Forwards connections to one address, until it is dropped.
pub struct TcpProxy {
    address: SocketAddr,
    faults: watch::Sender<TcpFaults>,
    received: Arc<AtomicU64>,
    _task: JoinSet<()>,
}

#[derive(Clone, Copy, Default)]
struct TcpFaults {
    cut: bool,
    silent: bool,
    round_trip: Duration,
}

impl TcpProxy {
    /// Listens on a free port.
    pub async fn to(target: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.during("listen for a TCP proxy")?;
        let address = listener.local_addr().during("listen for a TCP proxy")?;
        let (faults, current) = watch::channel(TcpFaults::default());
        let (mut task, received) = (JoinSet::new(), Arc::<AtomicU64>::default());
        let counter = received.clone();
        task.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let (mut current, forward) =
                    (current.clone(), forward(near, target, current.clone(), counter.clone()));
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = current.wait_for(|faults| faults.cut) => {}
                        _ = forward => {}
                    }
                });
            }
        });
        Ok(Self { address, faults, received, _task: task })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many bytes the target has sent through it.
    pub fn bytes_received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    /// While it is cut, it closes every connection.
    pub fn set_cut(&self, cut: bool) {
        self.faults.send_modify(|faults| faults.cut = cut);
    }

    /// While it is silent, it delivers nothing. What was sent meanwhile arrives afterwards, as TCP would resend it.
    pub fn set_silent(&self, silent: bool) {
        self.faults.send_modify(|faults| faults.silent = silent);
    }

    /// Delays what is sent from now on by half of `round_trip`, in each direction.
    pub fn set_round_trip(&self, round_trip: Duration) {
        self.faults.send_modify(|faults| faults.round_trip = round_trip);
    }
}

async fn forward(
    mut near: TcpStream,
    target: SocketAddr,
    faults: watch::Receiver<TcpFaults>,
    received: Arc<AtomicU64>,
) -> io::Result<()> {
    let mut far = TcpStream::connect(target).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    tokio::try_join!(
        copy(from_near, to_far, &faults, None),
        copy(from_far, to_near, &faults, Some(&received))
    )
    .map(drop)
}

/// Copies one direction. Its end is delayed and silenced like its data.
async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    faults: &watch::Receiver<TcpFaults>,
    counter: Option<&AtomicU64>,
) -> io::Result<()> {
    let (sender, mut in_flight) = mpsc::channel(READS_IN_FLIGHT);
    let read = async move {
        let mut buffer = vec![0; 32 << 10];
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            counter.inspect(|it| _ = it.fetch_add(length as u64, Ordering::Relaxed));
            let due = Instant::now() + faults.borrow().round_trip / 2;
            if sender.send((due, buffer[..length].to_vec())).await.is_err() || length == 0 {
                return Ok(());
            }
        }
    };
    let write = async {
        let mut faults = faults.clone();
        while let Some((due, bytes)) = in_flight.recv().await {
            // Even a sleep that is already over waits for the timer's next tick.
            if due > Instant::now() {
                sleep_until(due).await;
            }
            faults.wait_for(|faults| !faults.silent).await.map(drop).map_err(io::Error::other)?;
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
