//! The libraries' warnings, as `warning: …` lines on standard error, and what a worker loads and frees.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if *event.metadata().level() != Level::INFO {
            write!(line, "warning: ")?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

pub fn install() {
    let shown = Targets::new().with_default(Level::WARN).with_target("burn_moe::remote", Level::INFO);
    // Burn warns of every connection that closes without a session, such as a client's probe.
    let shown = shown.with_target("burn_remote", Level::ERROR);
    tracing_subscriber::fmt().with_writer(std::io::stderr).event_format(Line).finish().with(shown).init();
}
