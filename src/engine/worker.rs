//! The engine's thread: it steps the scheduler, and turns each sequence's steps into events.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use async_channel::Sender;

use super::{Event, Load, ReplyReader, Scheduler, Sequence, SequenceId};
use crate::chat::Json;
use crate::{Error, Result, Tokenizer};

/// A checked request.
pub struct Job {
    pub sequence: Sequence,
    pub stop: Vec<String>,
    /// The tools of a conversation, or `None` for a raw prompt.
    pub tools: Option<Vec<Json>>,
    pub events: Sender<Result<Event>>,
}

pub fn stopped() -> Error {
    Error::Device("the engine's thread has stopped".into())
}

/// How often an idle engine asks whether the model's workers are there.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// What the engine's thread tells its handles.
#[derive(Default)]
pub struct Status {
    pub load: Load,
    /// Why a worker cannot be used, while one cannot.
    pub outage: Option<String>,
}

/// Serves groups of jobs until no handle is left.
pub fn serve(mut scheduler: Scheduler, tokenizer: &Tokenizer, groups: &Receiver<Vec<Job>>, status: &Mutex<Status>) {
    let mut clients: HashMap<SequenceId, (ReplyReader, Sender<Result<Event>>)> = HashMap::new();
    let report = |scheduler: &Scheduler| {
        let expert_cache = scheduler.expert_cache_use();
        if let Ok(mut status) = status.lock() {
            status.load = Load { running: scheduler.running(), waiting: scheduler.waiting(), expert_cache };
        }
    };
    let set_outage = |error: Option<&Error>| {
        let Ok(mut status) = status.lock() else { return };
        match (std::mem::replace(&mut status.outage, error.map(Error::to_string)), error) {
            (None, Some(error)) => tracing::warn!("{error}"),
            (Some(_), None) => tracing::warn!("the workers are back"),
            _ => (),
        }
    };
    loop {
        let mut first = None;
        if scheduler.is_idle() {
            report(&scheduler);
            match groups.recv_timeout(if scheduler.has_workers() { CHECK_EVERY } else { Duration::MAX }) {
                Ok(jobs) => first = Some(jobs),
                Err(RecvTimeoutError::Timeout) => set_outage(scheduler.check_workers().err().as_ref()),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        for jobs in first.into_iter().chain(groups.try_iter()) {
            let mut group = None;
            for Job { sequence, stop, tools, events } in jobs {
                match ReplyReader::new(tokenizer, &sequence.ids, &stop, sequence.options.min_tokens, tools.as_deref()) {
                    Ok(reader) => {
                        let id = scheduler.queue(sequence, group);
                        group.get_or_insert(id);
                        clients.insert(id, (reader, events));
                    }
                    Err(error) => drop(events.try_send(Err(error))),
                }
            }
        }
        clients.extract_if(|_, (_, events)| events.is_closed()).for_each(|(id, _)| scheduler.cancel(id));
        scheduler.admit();
        report(&scheduler);

        for (id, step) in scheduler.step() {
            match &step {
                Err(error @ Error::Worker(_)) => set_outage(Some(error)),
                Ok(step) if step.id.is_some() => set_outage(None),
                _ => (),
            }
            // Steps that were queued past a stop string have no client.
            let Some((reader, events)) = clients.get_mut(&id) else { continue };
            let event = step.and_then(|step| reader.read(step));
            let has_ended = !event.as_ref().is_ok_and(|event| event.finish.is_none());
            if events.try_send(event).is_err() || has_ended {
                clients.remove(&id);
                scheduler.cancel(id);
            }
        }
    }
}
