use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use burn_moe::{DeviceMemory, Model, PlannedTensor};
use burn_moe_rocm::device_name;
use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;
use serde_json::json;

use crate::options::ModelOptions;
use crate::table::table;

#[derive(Args)]
pub struct Inspect {
    /// Plan as `serve --sequences N` does [default: one sequence, as a session has it]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    sequences: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Serialize)]
struct Row<'a> {
    name: String,
    shape: &'a [usize],
    encoding: &'a str,
    held_as: String,
    residency: String,
    device: String,
    mapped: bool,
    cached: bool,
    implementation: String,
    bytes: u64,
}

impl<'a> Row<'a> {
    fn new(tensor: &'a PlannedTensor) -> Self {
        let more = if tensor.stored.len() > 1 { format!(" (+{})", tensor.stored.len() - 1) } else { String::new() };
        Self {
            name: format!("{}{more}", tensor.stored[0].0),
            shape: &tensor.shape,
            encoding: &tensor.stored_as,
            held_as: tensor.encoding.to_string(),
            residency: format!("{:?}", tensor.residency).to_lowercase(),
            device: device_name(&tensor.device),
            mapped: tensor.mapped,
            cached: tensor.cached,
            implementation: format!("{:?}", tensor.implementation).to_lowercase(),
            bytes: tensor.bytes,
        }
    }

    fn cells(&self) -> [String; 7] {
        let held = match self.residency.as_str() {
            "keep" if self.mapped => "keep, mapped".into(),
            "keep" => "keep".into(),
            _ => format!("expand to {}", self.held_as),
        };
        let held = if self.cached { format!("{held}, pinned") } else { held };
        let (shape, size) = (format!("{:?}", self.shape), ByteSize(self.bytes).to_string());
        [self.name.clone(), shape, self.encoding.into(), held, self.device.clone(), self.implementation.clone(), size]
    }
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let (path, mut options) = self.model.prepare()?;
        options.context = self.model.context().unwrap_or(options.context);
        options.pool = self.sequences.map(|sequences| self.model.pool(sequences.into()));
        let model = Model::open(path, &options)?;
        let (plan, memory) = (model.plan(), &model.plan().memory);
        let (rows, fit) = (plan.tensors.iter().map(Row::new).collect::<Vec<_>>(), memory.check());

        let mut out = std::io::BufWriter::new(std::io::stdout().lock());
        if self.json {
            let sum = |part: fn(&DeviceMemory) -> u64| memory.devices.iter().map(part).fold(0, u64::saturating_add);
            let of_device = |on: &DeviceMemory| {
                json!({
                    "device": device_name(&on.device),
                    "weight_bytes": on.weights,
                    "expert_cache_bytes": on.expert_cache,
                    "expert_slots": on.expert_slots,
                    "state_bytes": on.state,
                    "scratch_bytes": on.scratch,
                    "total_bytes": on.total(),
                    "limit_bytes": on.limit,
                })
            };
            let report = json!({
                "architecture": model.architecture(),
                "dtype": plan.dtype.name(),
                "context": memory.context,
                "sequences": memory.sequences,
                "cache_tokens": memory.size.tokens(),
                "weight_bytes": sum(|on| on.weights),
                "state_bytes": sum(|on| on.state),
                "scratch_bytes": sum(|on| on.scratch),
                "total_bytes": memory.total(),
                "devices": memory.devices.iter().map(of_device).collect::<Vec<_>>(),
                "cpu_expert_layers": plan.cpu_expert_layers(),
                "fits": fit.is_ok(),
                "notes": plan.notes,
                "tensors": rows,
            });
            writeln!(out, "{report}")?;
        } else {
            let heading = ["tensor", "shape", "encoding", "residency", "device", "code", "size"].map(String::from);
            table(&mut out, &[heading].into_iter().chain(rows.iter().map(Row::cells)).collect::<Vec<_>>())?;

            writeln!(out, "\n{} in {}", model.architecture(), plan.dtype.name())?;
            table(
                &mut out,
                &memory.devices.iter().flat_map(|on| totals(on, &rows, memory.size.tokens())).collect::<Vec<_>>(),
            )?;
        }
        out.flush()?;
        plan.notes
            .iter()
            .cloned()
            .chain(fit.err().map(|error| error.to_string()))
            .for_each(|note| tracing::warn!("{note}"));
        Ok(())
    }
}

fn totals(on: &DeviceMemory, rows: &[Row], tokens: usize) -> Vec<[String; 3]> {
    let (device, mut by_encoding) = (device_name(&on.device), BTreeMap::new());
    rows.iter()
        .filter(|row| row.device == device)
        .for_each(|row| *by_encoding.entry(&row.held_as).or_insert(0) += row.bytes);
    let mut totals: Vec<_> =
        by_encoding.into_iter().map(|(name, bytes)| (format!("weights in {name}"), bytes)).collect();
    totals.extend((on.expert_slots > 0).then(|| (format!("{} expert slots", on.expert_slots), on.expert_cache)));
    totals.push((format!("state for {tokens} tokens"), on.state));
    totals.extend([("scratch".into(), on.scratch), ("total".into(), on.total())]);
    totals.extend(on.limit.map(|limit| ("limit".into(), limit)));
    totals.into_iter().map(|(what, bytes)| [device.clone(), what, ByteSize(bytes).to_string()]).collect()
}
