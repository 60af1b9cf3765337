//! Accepting connections, closing those that do nothing, and stopping.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

/// Connections that may be open without a request in the queue. With one more, the oldest of them is closed.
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
pub struct Link(Weak<()>);

/// While this lasts, its connection is not closed to make room for another.
#[derive(Clone)]
pub struct Busy {
    _connection: Option<Arc<()>>,
}

impl Link {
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
    /// Oldest first. The `Arc` has other owners while the connection is [`Busy`].
    open: VecDeque<(Arc<()>, AbortHandle)>,
}

impl Connections {
    pub fn new(router: Router, patience: Duration, phase: &'static watch::Sender<Phase>) -> Self {
        Self { router, patience, phase, tasks: JoinSet::new(), open: VecDeque::new() }
    }

    /// Serves until the future is dropped, which closes the listener.
    pub async fn accept(&mut self, listener: TcpListener) {
        loop {
            let accepted = listener.accept().await;
            while self.tasks.try_join_next().is_some() {}
            self.open.retain(|(_, task)| !task.is_finished());
            let is_idle = |(owners, _): &(Arc<()>, AbortHandle)| Arc::strong_count(owners) == 1;
            // An error is most likely a lack of file descriptors.
            if (accepted.is_err() || self.open.iter().filter(|it| is_idle(it)).count() >= MAX_IDLE)
                && let Some((_, task)) = self.open.iter().position(is_idle).and_then(|at| self.open.remove(at))
            {
                task.abort();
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
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(self.patience));
        let owners = Arc::new(());
        let service = TowerToHyperService::new(self.router.clone().layer(Extension(Link(Arc::downgrade(&owners)))));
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
        self.open.push_back((owners, task));
    }

    /// Lets open requests finish for `grace`, and then ends them.
    pub async fn drain(mut self, grace: Duration) {
        for (phase, time) in [(Phase::Draining, grace), (Phase::Ending, LAST_WRITES)] {
            self.phase.send_replace(phase);
            let _late = timeout(time, async { while self.tasks.join_next().await.is_some() {} }).await;
        }
    }
}
