//! Telling the user which devices there are, and which one a command took.

use std::io::Write;

use anyhow::Result;
use burn::tensor::Device;
use burn_moe_rocm::{Api, Gpu, GpuKind, device_name, gpu_of};
use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::table::table;

/// Prints one line on standard error, such as `device: rocm:0 (AMD Radeon RX 7800 XT, gfx1101)`.
pub fn announce(devices: &[Device]) {
    let describe = |device: &Device| match gpu_of(device) {
        Some(gpu) => format!("{gpu} ({}, {})", gpu.name, gpu.target),
        None => device_name(device),
    };
    eprintln!("device: {}", devices.iter().map(describe).collect::<Vec<_>>().join(", "));
}

#[derive(Args)]
pub struct Devices {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

/// A device, or an interface that lists none, which has only its name and a problem.
#[derive(Default, Serialize)]
struct Row {
    device: String,
    name: Option<String>,
    target: Option<String>,
    kind: Option<&'static str>,
    total_bytes: Option<u64>,
    free_bytes: Option<u64>,
    problem: Option<String>,
}

impl Row {
    fn of_gpu(gpu: Gpu) -> Self {
        Self {
            device: gpu.to_string(),
            kind: Some(match gpu.kind {
                GpuKind::Discrete => "discrete",
                GpuKind::Software => "software",
                _ => "integrated",
            }),
            total_bytes: Some(gpu.total_memory),
            free_bytes: gpu.memory().map(|memory| memory.free),
            name: Some(gpu.name),
            target: Some(gpu.target),
            problem: gpu.problem,
        }
    }

    fn of_cpu() -> Self {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        Self {
            device: "cpu".into(),
            name: system.cpus().first().map(|cpu| cpu.brand().trim().into()),
            target: Some(std::env::consts::ARCH.into()),
            kind: Some("cpu"),
            total_bytes: Some(system.total_memory()),
            free_bytes: Some(system.available_memory()),
            problem: None,
        }
    }

    fn cells(&self) -> Option<[String; 6]> {
        let size = |bytes: Option<u64>| bytes.map_or_else(|| "unknown".into(), |bytes| ByteSize(bytes).to_string());
        let kind = self.kind?.into();
        let [name, target] = [&self.name, &self.target].map(|text| text.clone().unwrap_or_default());
        Some([self.device.clone(), name, target, kind, size(self.total_bytes), size(self.free_bytes)])
    }
}

impl Devices {
    pub fn run(self) -> Result<()> {
        let of_api = |api: Api| match api.gpus() {
            Ok(gpus) => gpus.into_iter().map(Row::of_gpu).collect(),
            Err(problem) => vec![Row { device: api.to_string(), problem: Some(problem.to_string()), ..Row::default() }],
        };
        let rows: Vec<Row> = Api::ALL.into_iter().flat_map(of_api).chain([Row::of_cpu()]).collect();

        let mut out = std::io::stdout().lock();
        if self.json {
            return Ok(writeln!(out, "{}", serde_json::to_string(&rows)?)?);
        }
        let heading = ["device", "name", "target", "kind", "total", "free"].map(String::from);
        table(&mut out, &[heading].into_iter().chain(rows.iter().filter_map(Row::cells)).collect::<Vec<_>>())?;
        for row in &rows {
            if let Some(problem) = &row.problem {
                writeln!(out, "cannot use {}: {problem}", row.device)?;
            }
        }
        Ok(())
    }
}
