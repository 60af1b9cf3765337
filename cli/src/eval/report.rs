//! A measurement's result, as text, JSON or an image.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn_moe::Model;
use burn_moe::eval::{Accuracy, Divergence, Estimate, EvalOptions, ExpertUse, LayerUse, Perplexity, Windows};
use burn_moe_checkpoint::{Checkpoint, is_same_file};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use crate::options::ModelOptions;

#[derive(Args)]
pub struct Output {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also report how evenly each layer's experts were used
    #[arg(long)]
    experts: bool,
    /// Write a heat map of layers by experts
    #[arg(long, value_name = "FILE")]
    experts_svg: Option<PathBuf>,
}

impl Output {
    /// Finds a mistyped path now, and not after the measurement of `input`.
    pub fn check(&self, input: &Path) -> Result<()> {
        let Some(path) = &self.experts_svg else { return Ok(()) };
        let placed = path.parent().is_some_and(|folder| folder.as_os_str().is_empty() || folder.is_dir());
        ensure!(placed && !path.is_dir(), "cannot write {}: it must be a file in a folder that exists", path.display());
        let is_input = path.is_file() && is_same_file(path, input);
        ensure!(!is_input, "cannot write {}: it is the file that is being read", path.display());
        Ok(())
    }

    /// Refuses an image that would replace a file of the model at `model`.
    pub fn check_model(&self, model: &Path) -> Result<()> {
        let Some(path) = &self.experts_svg else { return Ok(()) };
        Ok(Checkpoint::open(model)?.check_output(path)?)
    }

    pub fn options(&self, model: &ModelOptions) -> EvalOptions {
        let mut options = EvalOptions::default();
        options.context = model.context();
        options.experts = self.experts || self.experts_svg.is_some();
        options
    }

    /// Reports what `model` did on `file`. The figures and the image are each written even if the other cannot be.
    pub fn write(&self, report: Report, model: &Model, file: &Path) -> Result<()> {
        let printed = self.print(&report);
        if let (Some(path), Some(experts)) = (&self.experts_svg, &report.experts) {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let image = experts.heat_map(&format!("{} on {name}", model.architecture()));
            std::fs::write(path, image).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(printed?)
    }

    fn print(&self, report: &Report) -> std::io::Result<()> {
        let mut out = std::io::stdout().lock();
        let experts = report.experts.as_ref().filter(|_| self.experts);
        if self.json {
            let object = Object {
                figures: &report.json,
                log_likelihoods: report.log_likelihoods.as_deref(),
                experts: experts.map(|experts| experts.layers.iter().map(layer_json).collect()),
            };
            let mut out = BufWriter::new(out);
            serde_json::to_writer(&mut out, &object)?;
            writeln!(out)?;
            return out.flush();
        }
        for (name, value) in &report.lines {
            writeln!(out, "{name:<22} {value}")?;
        }
        experts.map_or(Ok(()), |experts| table(&mut out, &experts.layers))
    }
}

fn layer_json(layer: &LayerUse) -> Value {
    json!({
        "layer": layer.layer,
        "evenness": layer.evenness(),
        "peak": layer.peak(),
        "unused": layer.unused(),
        "counts": layer.counts,
    })
}

fn table(out: &mut impl Write, layers: &[LayerUse]) -> std::io::Result<()> {
    if layers.is_empty() {
        return writeln!(out, "\nthe model has no experts");
    }
    writeln!(out, "\nlayer  experts  unused  evenness    peak")?;
    for layer in layers {
        let index = layer.layer;
        let experts = layer.counts.len();
        let unused = layer.unused();
        writeln!(out, "{index:>5}  {experts:>7}  {unused:>6}  {:>8.3}  {:>6.2}", layer.evenness(), layer.peak())?;
    }
    Ok(())
}

/// What `--json` prints.
#[derive(Serialize)]
struct Object<'a> {
    #[serde(flatten)]
    figures: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    log_likelihoods: Option<&'a [Vec<f64>]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    experts: Option<Vec<Value>>,
}

pub struct Report {
    lines: Vec<(&'static str, String)>,
    json: Value,
    /// The log-likelihood of each choice of each item. Kept apart from `json`, where each number would take
    /// eight times the memory.
    log_likelihoods: Option<Vec<Vec<f64>>>,
    experts: Option<ExpertUse>,
}

impl Report {
    pub fn perplexity(found: Perplexity) -> Self {
        Self::new(found.experts).headline("perplexity", "perplexity", found.perplexity, 4).windows(found.windows)
    }

    pub fn kl(found: Divergence) -> Self {
        Self::new(found.experts)
            .headline("KL(reference ‖ model)", "kl", found.kl, 6)
            .quantile("median", "kl_median", found.median)
            .quantile("99th percentile", "kl_percentile_99", found.percentile_99)
            .figure("top-1 agreement", "top1_agreement", found.top1_agreement)
            .figure("perplexity", "perplexity", found.perplexity)
            .figure("reference perplexity", "reference_perplexity", found.reference_perplexity)
            .windows(found.windows)
    }

    pub fn choice(found: Accuracy) -> Self {
        let report = Self::new(found.experts).headline("accuracy", "accuracy", found.accuracy, 4);
        let report = report.figure("length-normalised", "normalized_accuracy", found.normalized_accuracy);
        let report = report.count("items", "items", found.log_likelihoods.len());
        Self { log_likelihoods: Some(found.log_likelihoods), ..report }
    }

    fn new(experts: Option<ExpertUse>) -> Self {
        Self { lines: Vec::new(), json: json!({}), log_likelihoods: None, experts }
    }

    /// Adds the main figure, whose error has the plain JSON key `standard_error`.
    fn headline(mut self, name: &'static str, key: &str, estimate: Estimate, places: usize) -> Self {
        self.lines.push((name, format!("{estimate:.places$}")));
        self.json[key] = json!(estimate.value);
        self.json["standard_error"] = json!(estimate.standard_error);
        self
    }

    fn figure(mut self, name: &'static str, key: &str, estimate: Estimate) -> Self {
        self.lines.push((name, estimate.to_string()));
        self.json[key] = json!(estimate.value);
        self.json[format!("{key}_standard_error")] = json!(estimate.standard_error);
        self
    }

    fn quantile(mut self, name: &'static str, key: &str, value: f64) -> Self {
        self.lines.push((name, format!("{value:.6}")));
        self.json[key] = json!(value);
        self
    }

    fn count(mut self, name: &'static str, key: &str, count: usize) -> Self {
        self.lines.push((name, count.to_string()));
        self.json[key] = json!(count);
        self
    }

    fn windows(self, windows: Windows) -> Self {
        self.count("tokens scored", "tokens", windows.tokens)
            .count("windows", "windows", windows.count)
            .count("window", "window", windows.window)
            .count("stride", "stride", windows.stride)
    }
}
