//! What the server says of its work: a line for each request, and Prometheus metrics. Neither holds a client's text.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use burn_moe::engine::{Load, Usage};
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::speed::Tally;

/// Lines that may wait for standard error. More are dropped, so that a pipe which nobody reads stalls no request.
const WAITING_LINES: usize = 1024;
/// What nginx logs for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;

pub struct Reporter {
    lines: SyncSender<String>,
    registry: Registry,
    requests: IntCounterVec,
    tokens: IntCounterVec,
    first_token: Histogram,
    duration: Histogram,
    sequences: IntGaugeVec,
    memory: IntGauge,
    experts: IntCounterVec,
    hit_rate: GaugeVec,
}

impl Reporter {
    pub fn new() -> prometheus::Result<Self> {
        let (lines, waiting) = sync_channel::<String>(WAITING_LINES);
        std::thread::spawn(move || waiting.iter().for_each(|line| eprintln!("{line}")));
        let registry = Registry::new_custom(Some("burn_moe".into()), None)?;
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            metric: prometheus::Result<C>,
        ) -> prometheus::Result<C> {
            metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        }
        let counter = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let seconds = |name, help| {
            let options = HistogramOpts::new(name, help).buckets(prometheus::exponential_buckets(0.01, 2.0, 16)?);
            add(&registry, Histogram::with_opts(options))
        };
        Ok(Self {
            lines,
            requests: counter("requests_total", "Requests that have ended.", &["route", "status"])?,
            tokens: counter(
                "tokens_total",
                "Tokens of those requests. Cached ones are part of the prompt's, and accepted drafts part of the completion's.",
                &["kind"],
            )?,
            first_token: seconds("first_token_seconds", "From a request's head to its first token.")?,
            duration: seconds("request_seconds", "From the head of a request that got a token to its end.")?,
            sequences: add(
                &registry,
                IntGaugeVec::new(Opts::new("sequences", "Sequences in the engine."), &["state"]),
            )?,
            memory: add(&registry, IntGauge::new("request_memory_bytes", "What open requests are charged."))?,
            experts: counter(
                "cached_experts_total",
                "Experts that passes needed, and those fetched for it.",
                &["kind"],
            )?,
            hit_rate: add(
                &registry,
                GaugeVec::new(
                    Opts::new("expert_cache_hit_rate", "The share of needed experts that were on the GPU."),
                    &[],
                ),
            )?,
            registry,
        })
    }

    /// Writes a line to standard error, and never waits for that.
    pub fn say(&self, line: String) {
        drop(self.lines.try_send(line));
    }

    /// The metrics in Prometheus's text format.
    pub fn metrics(&self, load: Load, memory: usize) -> prometheus::Result<String> {
        self.sequences.with_label_values(&["running"]).set(load.running as i64);
        self.sequences.with_label_values(&["waiting"]).set(load.waiting as i64);
        self.memory.set(memory as i64);
        if let Some(used) = load.expert_cache {
            // Two requests for the metrics must not both add the same difference.
            static UPDATING: Mutex<()> = Mutex::new(());
            let _alone = UPDATING.lock();
            for (kind, count) in [("needed", used.needed), ("fetched", used.fetched)] {
                let counter = self.experts.with_label_values(&[kind]);
                counter.inc_by(count.saturating_sub(counter.get()));
            }
            self.hit_rate.with_label_values::<&str>(&[]).set(used.hit_rate().unwrap_or(f64::NAN));
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

/// One request, which is reported when this is dropped.
pub struct Record {
    reporter: &'static Reporter,
    /// The pattern that it matched, and not the path that it sent.
    route: &'static str,
    start: Instant,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
struct Outcome {
    status: Option<u16>,
    first_token: Option<Duration>,
    /// Of each choice.
    usage: Vec<Usage>,
}

impl Record {
    pub fn new(reporter: &'static Reporter, route: &'static str) -> Self {
        Self { reporter, route, start: Instant::now(), outcome: Mutex::default() }
    }

    fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How the request ended. For a stream, that is the status of its last event.
    pub fn end(&self, status: StatusCode) {
        self.outcome().status = Some(status.as_u16());
    }

    pub fn progress(&self, choice: usize, usage: Usage) {
        let mut outcome = self.outcome();
        outcome.first_token.get_or_insert_with(|| self.start.elapsed());
        let choices = outcome.usage.len().max(choice + 1);
        outcome.usage.resize(choices, Usage::default());
        outcome.usage[choice] = usage;
    }

    /// The tokens of all choices so far.
    pub fn usage(&self) -> Usage {
        self.outcome().usage.iter().fold(Usage::default(), |mut sum, usage| {
            sum.prompt_tokens += usage.prompt_tokens;
            sum.cached_tokens += usage.cached_tokens;
            sum.completion_tokens += usage.completion_tokens;
            sum.drafted_tokens += usage.drafted_tokens;
            sum.accepted_tokens += usage.accepted_tokens;
            sum
        })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let reporter = self.reporter;
        let usage = self.usage();
        let Outcome { status, first_token, .. } = *self.outcome();
        let status = status.unwrap_or(CLIENT_LEFT).to_string();
        reporter.requests.with_label_values(&[self.route, &status]).inc();
        let mut line = format!("{} {status}", self.route);
        if let Some(first_token) = first_token {
            let total = self.start.elapsed();
            line = format!("{line}: {}", Tally { usage, first_token, total });
            reporter.first_token.observe(first_token.as_secs_f64());
            reporter.duration.observe(total.as_secs_f64());
            let kinds = [
                ("prompt", usage.prompt_tokens),
                ("cached", usage.cached_tokens),
                ("completion", usage.completion_tokens),
                ("drafted", usage.drafted_tokens),
                ("accepted", usage.accepted_tokens),
            ];
            kinds.into_iter().for_each(|(kind, count)| reporter.tokens.with_label_values(&[kind]).inc_by(count as u64));
        }
        reporter.say(line);
    }
}
