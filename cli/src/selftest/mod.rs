//! Every kernel against its definition, which runs on the CPU, and then its bandwidth.

mod cases;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, capture};
use burn_moe::{DeviceChoice, Ops, Policy};
use burn_moe_checkpoint::one_line;
use clap::Args;

use cases::{CASES, Case, Inputs};

#[derive(Args)]
pub struct Selftest {
    /// auto, cpu, rocm:N, cuda:N or vulkan:N
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Only check values. Measuring needs about 2 GB on the device
    #[arg(long)]
    no_speed: bool,
}

impl Selftest {
    pub fn run(self) -> Result<()> {
        let device = self.device.open()?;
        let mut out = std::io::stdout();
        crate::devices::announce(std::slice::from_ref(&device));
        let name = describe(&device);
        writeln!(
            out,
            "burn-moe {} on {name}, {} {}",
            env!("CARGO_PKG_VERSION"),
            std::env::consts::OS,
            std::env::consts::ARCH
        )?;
        // The stand-in for AMD's library says so in the name. Its times say nothing about a card.
        let timed = !self.no_speed && !name.contains("(interpreted)");
        writeln!(
            out,
            "{:<24}{:<20}{:<20}{:<20}{}",
            "kernel",
            "f32",
            "bf16",
            "f16",
            if timed { format!("GB/s in {}", Inputs::timed_dtype(&device).name()) } else { String::new() }
        )?;

        let mut mismatches = 0;
        let mut unmeasured = Vec::new();
        for case in CASES {
            write!(out, "{:<24}", case.name)?;
            let before = mismatches;
            for (dtype, limit) in [(DType::F32, 1e-5), (DType::BF16, 4e-3), (DType::F16, 5e-4)] {
                if !device.supports_dtype(dtype) {
                    write!(out, "{:<20}", "not on this device")?;
                    continue;
                }
                let error = relative_error(case, &device, dtype)?;
                let matches = error < limit;
                mismatches += usize::from(!matches);
                write!(out, "{:<20}", format!("{} {error:.0e}", if matches { "ok" } else { "MISMATCH" }))?;
            }
            if timed && mismatches == before {
                match bytes_per_second(case, &device) {
                    Ok(rate) => write!(out, "{:.0}", rate / 1e9)?,
                    Err(error) => {
                        write!(out, "not measured")?;
                        unmeasured.push((case.name, error));
                    }
                }
                device.memory_cleanup();
            }
            writeln!(out)?;
        }
        for (name, error) in unmeasured {
            tracing::warn!("`{name}` was not measured: {}", one_line(&error));
        }
        ensure!(mismatches == 0, "{mismatches} results differ from their definitions");
        Ok(())
    }
}

fn describe(device: &Device) -> String {
    #[cfg(any(feature = "rocm", feature = "cuda", feature = "vulkan"))]
    if let Some(identity) = device.identity() {
        return format!("{} [{}]", identity.name, identity.fingerprint);
    }
    format!("{device:?}")
}

fn native(case: &Case) -> Ops {
    case.schedule.into_iter().fold(Ops::new(Policy::Native), Ops::with_schedule)
}

/// The L2 norm of the native result's difference from the definition's, over the norm of the definition's.
fn relative_error(case: &Case, device: &Device, dtype: DType) -> Result<f64> {
    let result = |ops, device| -> Result<Vec<f64>> {
        let mut call = (case.prepare)(&mut Inputs::small(device, dtype));
        Ok(call(ops)?.try_into_data()?.iter().collect())
    };
    let (found, expected) = (result(native(case), device)?, result(Ops::new(Policy::Composable), &Device::flex())?);
    let difference: f64 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    Ok((difference / expected.iter().map(|value| value * value).sum::<f64>()).sqrt())
}

/// The bytes of the inputs over the time of a call, replayed as a graph where there are graphs.
fn bytes_per_second(case: &Case, device: &Device) -> Result<f64> {
    let mut inputs = Inputs::large(device);
    let mut call = (case.prepare)(&mut inputs);
    // A kernel whose inputs were not allocated is skipped, and only reading its result says so.
    call(native(case))?.slice([0..1, 0..1]).try_into_data()?;
    let mut graph = capture(device, || call(native(case)));
    graph.output().clone()?;

    let start = Instant::now();
    let mut calls = 0;
    while start.elapsed() < Duration::from_millis(200) {
        for _ in 0..4 {
            // SAFETY: `call` owns every tensor that it touches and outlives the graph, and one thread uses them.
            unsafe { graph.replay() };
            calls += 1;
        }
        device.sync()?;
    }
    Ok((calls * inputs.bytes) as f64 / start.elapsed().as_secs_f64())
}
