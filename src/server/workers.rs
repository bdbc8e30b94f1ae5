//! The threads that serve sandboxes. A connection stays on the one that had the fewest.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use crate::domain::client_of;
use crate::ingress::ListenerState;
use crate::resources;
use crate::scheduler::{self, Owner, abortable, on_worker_idle, set_owner_and_wait};

/// After a failed accept, as when descriptors have run out.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// For the threads that parse large bodies.
const MAX_HELPERS: usize = 2;
const RETURN_MEMORY_EVERY: Duration = Duration::from_secs(10);

/// For each thread that lasts. The allocator would keep what a peak has freed until the next one.
pub async fn return_memory() {
    loop {
        tokio::time::sleep(RETURN_MEMORY_EVERY).await;
        mimalloc::collect(false);
    }
}

/// Dropping it ends the threads.
pub struct Workers(Vec<Worker>);

struct Worker {
    runtime: Handle,
    /// Counts its connections.
    load: TaskTracker,
    _running: oneshot::Sender<()>,
}

impl Workers {
    pub fn start(count: usize) -> io::Result<Arc<Self>> {
        let start = |number| {
            let runtime = Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(MAX_HELPERS)
                .on_thread_park(on_worker_idle)
                .build()?;
            runtime.spawn(return_memory());
            let (_running, dropped) = oneshot::channel();
            let worker =
                Worker { runtime: runtime.handle().clone(), load: TaskTracker::new(), _running };
            let thread = std::thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || runtime.block_on(dropped))?;
            Ok(worker)
        };
        (0..count.max(1)).map(start).collect::<io::Result<_>>().map(|all| Arc::new(Self(all)))
    }

    /// Runs something that lasts, on the last worker.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.0[self.0.len() - 1].runtime.spawn(work);
    }

    /// Accepts on the first worker until the drain. What comes later waits for the next process,
    /// if systemd holds the socket.
    pub fn accept<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        shared: &Arc<ListenerState>,
        listener: TcpListener,
        serve: impl Fn(Arc<ListenerState>, TcpStream, SocketAddr) -> F + Clone + Send + Sync + 'static,
    ) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        crate::socket::tune((&listener).into())?;
        let _inside = self.0[0].runtime.enter();
        // Held as a stream, which can say when it is readable. Accepting through tokio's listener
        // would register each connection here, only for its own worker to register it again.
        let listener = TcpStream::from_std(Socket::from(listener).into())?;
        let (workers, shared) = (self.clone(), shared.clone());
        shared.proxy.tasks.clone().spawn(async move {
            let take =
                || SockRef::from(&listener).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
            let hand_over = |(stream, from): (Socket, socket2::SockAddr)| {
                let Some(from) = from.as_socket() else { return };
                let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                let worker = workers.0.iter().min_by_key(|worker| worker.load.len());
                let Some(Worker { runtime, load, .. }) = worker else { return };
                let held = (load.token(), shared.proxy.tasks.token());
                let (shared, serve) = (shared.clone(), serve.clone());
                runtime.spawn(abortable(async move {
                    let known = shared.proxy.sessions.at(from.ip()).map(|caller| caller.session);
                    resources::set_current(
                        known.as_ref().map_or(&shared.pending.quota, |it| &it.quota),
                    );
                    let is_known = known.is_some();
                    let stranger = Owner::Unauthenticated(client_of(from.ip()));
                    let owner = known.map_or(stranger, |it| Owner::Session(it.number));
                    // It has a descriptor while it waits.
                    let waiting = shared.pending.enter(from.ip(), scheduler::current());
                    set_owner_and_wait(owner).await;
                    if !is_known {
                        shared.pending.evict_for(from.ip(), 0, resources::Fill::Most).await;
                    }
                    drop(waiting);
                    if let Ok(stream) = TcpStream::from_std(stream.into()) {
                        serve(shared, stream, from).await;
                    }
                    drop(held);
                }));
            };
            let accepting = async {
                let mut failing = false;
                loop {
                    let accepted = listener.async_io(Interest::READABLE, take).await;
                    let was_failing = std::mem::replace(&mut failing, accepted.is_err());
                    if let Err(error) = accepted.map(hand_over) {
                        if !was_failing {
                            tracing::warn!("cannot accept a connection: {error}");
                        }
                        tokio::time::sleep(ACCEPT_BACKOFF).await;
                    }
                    tokio::task::coop::consume_budget().await;
                }
            };
            tokio::select! {
                biased;
                () = shared.stop.triggered() => {}
                () = accepting => {}
            }
            // Closing a listener resets the connections that it has queued.
            std::iter::from_fn(|| take().ok()).take(4096).for_each(hand_over);
        });
        Ok(())
    }
}
