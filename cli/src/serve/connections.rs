//! Accepting connections, closing those that do nothing, and stopping.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

/// Connections that may be open without a request in the queue. With one more, the one that has been silent longest is closed.
const MAX_IDLE: usize = 512;
/// What a connection may buffer, which also bounds a request's head.
const BUFFER_BYTES: usize = 64 << 10;
/// For the error events of replies that are cut short to be sent.
const LAST_WRITES: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// No request is taken, and those that are open may finish.
    Draining,
    /// Those that are still open get an error.
    Ending,
}

/// A request's connection.
#[derive(Clone)]
pub struct Link(Weak<Activity>);

/// When a connection last sent something, as a count of all such events. It has other owners while it is [`Busy`].
type Activity = AtomicU64;

/// While this lasts, its connection is not closed to make room for another.
#[derive(Clone)]
pub struct Busy {
    _connection: Option<Arc<Activity>>,
}

impl Link {
    /// Notes that the client has just sent something.
    pub fn touch(&self) {
        static EVENTS: AtomicU64 = AtomicU64::new(0);
        self.0.upgrade().inspect(|activity| activity.store(EVENTS.fetch_add(1, Relaxed), Relaxed));
    }

    pub fn busy(&self) -> Busy {
        Busy { _connection: self.0.upgrade() }
    }
}

pub struct Connections {
    router: Router,
    /// How long a client may take to send a request's head, and leave its answer unread.
    patience: Duration,
    phase: &'static watch::Sender<Phase>,
    tasks: JoinSet<()>,
    open: Vec<(Arc<Activity>, AbortHandle)>,
}

impl Connections {
    pub fn new(router: Router, patience: Duration, phase: &'static watch::Sender<Phase>) -> Self {
        Self { router, patience, phase, tasks: JoinSet::new(), open: Vec::new() }
    }

    /// Serves until the future is dropped, which closes the listener.
    pub async fn accept(&mut self, listener: TcpListener) {
        loop {
            let accepted = listener.accept().await;
            while self.tasks.try_join_next().is_some() {}
            self.open.retain(|(_, task)| !task.is_finished());
            let idle = (0..self.open.len()).filter(|&at| Arc::strong_count(&self.open[at].0) == 1);
            // An error is most likely a lack of file descriptors.
            if (accepted.is_err() || idle.clone().count() >= MAX_IDLE)
                && let Some(at) = idle.min_by_key(|&at| self.open[at].0.load(Relaxed))
            {
                self.open.swap_remove(at).1.abort();
            }
            match accepted {
                Ok((stream, _)) => self.start(stream),
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
            // A connection gets to send its request before a flood of others can push it out.
            tokio::task::yield_now().await;
        }
    }

    fn start(&mut self, stream: TcpStream) {
        // A token is a small write, which should not wait for the last one's acknowledgement.
        drop(stream.set_nodelay(true));
        // Left alone, the system buffers megabytes, and a client that never reads is not noticed for minutes.
        drop(SockRef::from(&stream).set_send_buffer_size(BUFFER_BYTES));
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(self.patience));
        let activity = Arc::default();
        let link = Link(Arc::downgrade(&activity));
        link.touch();
        let service = TowerToHyperService::new(self.router.clone().layer(Extension(link)));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.patience).max_buf_size(BUFFER_BYTES);
        let connection = http.serve_connection(TokioIo::new(Box::pin(stream)), service);
        let mut phase = self.phase.subscribe();
        let task = self.tasks.spawn(async move {
            let mut connection = pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                _ = phase.changed() => connection.as_mut().graceful_shutdown(),
            }
            // A connection that fails concerns only its client.
            drop(connection.await);
        });
        self.open.push((activity, task));
    }

    /// Lets open requests finish for `grace`, and then ends them.
    pub async fn drain(mut self, grace: Duration) {
        for (phase, time) in [(Phase::Draining, grace), (Phase::Ending, LAST_WRITES)] {
            self.phase.send_replace(phase);
            let _late = timeout(time, async { while self.tasks.join_next().await.is_some() {} }).await;
        }
    }
}
