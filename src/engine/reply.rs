use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_channel::Receiver;
use futures_core::Stream;

use super::worker::stopped;
use super::{Engine, Event};
use crate::Result;

/// The [`Event`]s of one request, which end with one that has a reason, or with an error. Dropping it cancels the
/// request.
///
/// As an iterator it blocks. Under any async runtime, await [`recv`](Self::recv) or [`whole`](Self::whole) instead.
pub struct Reply {
    /// `None` once the reply has ended.
    events: Option<Pin<Box<Receiver<Result<Event>>>>>,
    /// Keeps the engine's thread running. It is dropped after the channel, which that thread looks at.
    _engine: Engine,
}

impl Reply {
    pub(super) fn new(events: Receiver<Result<Event>>, engine: Engine) -> Self {
        Self { events: Some(Box::pin(events)), _engine: engine }
    }

    /// The next event, or `None` after the last.
    pub async fn recv(&mut self) -> Option<Result<Event>> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// All the events that are left, as one.
    pub async fn whole(mut self) -> Result<Event> {
        let mut whole = Event::default();
        while let Some(event) = self.recv().await {
            whole.append(event?);
        }
        Ok(whole)
    }

    /// The events as a [`Stream`].
    pub fn into_stream(self) -> ReplyStream {
        ReplyStream(self)
    }

    fn poll_recv(&mut self, context: &mut Context) -> Poll<Option<Result<Event>>> {
        let Some(events) = &mut self.events else { return Poll::Ready(None) };
        events.as_mut().poll_next(context).map(|event| Some(self.received(event)))
    }

    /// `None` is a channel that closed before the reply had ended.
    fn received(&mut self, event: Option<Result<Event>>) -> Result<Event> {
        let event = event.unwrap_or_else(|| Err(stopped()));
        if !event.as_ref().is_ok_and(|event| event.finish.is_none()) {
            self.events = None;
        }
        event
    }
}

impl Iterator for Reply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        let event = self.events.as_ref()?.recv_blocking().ok();
        Some(self.received(event))
    }
}

/// A [`Reply`] as a [`Stream`].
pub struct ReplyStream(Reply);

impl Stream for ReplyStream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Event>>> {
        self.0.poll_recv(context)
    }
}
