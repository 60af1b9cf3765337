//! The options that the commands which take a model share.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use burn::tensor::DType;
use burn_moe::hub::{self, Files};
use burn_moe::{
    CacheType, CpuExperts, DeviceChoice, Drafts, ExpertCacheSize, LoadOptions, Ops, Policy, PoolOptions, Residency,
};
use burn_moe_checkpoint::strip_bom;
use bytesize::ByteSize;
use clap::{Args, ValueEnum};

use crate::progress;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A folder, a GGUF file, or a name on the Hugging Face hub, such as OWNER/NAME or OWNER/NAME:Q4_K_M
    #[arg(short, long, default_value = "ibm-granite/granite-3.1-1b-a400m-instruct")]
    model: PathBuf,
    /// A PEFT folder with a LoRA adapter to apply; convert merges it
    #[arg(long, value_name = "DIR")]
    pub lora: Option<PathBuf>,
    /// auto, cpu, rocm:N, cuda:N or vulkan:N. The layers are divided among several GPUs and workers, as in rocm:0,rocm:1,remote:HOST:PORT
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = place)]
    device: Vec<Place>,
    /// Layers whose routed experts run on the CPU [default: none, or if the model does not fit and the GPU cannot cache them, the fewest that let it]
    #[arg(long, value_name = "N|all", value_parser = cpu_experts)]
    cpu_experts: Option<CpuExperts>,
    /// The cache on each GPU of experts that stay in the host's memory [default: what is left, if the model does not fit]
    #[arg(long, value_name = "SIZE|off", value_parser = expert_cache, conflicts_with = "cpu_experts")]
    expert_cache: Option<ExpertCacheSize>,
    /// The dtype of activations; auto is bf16 on ROCm and CUDA, and f32 elsewhere
    #[arg(long, value_enum, default_value_t)]
    dtype: DtypeChoice,
    /// How keys and values are held [default: as the activations are]
    #[arg(long, value_enum, value_name = "TYPE")]
    cache_type: Option<CacheChoice>,
    /// Native kernels where they exist, always, or never
    #[arg(long, value_enum, default_value_t)]
    ops: OpsChoice,
    /// Keep weights as stored, or expand them to the dtype
    #[arg(long, value_enum, default_value_t)]
    residency: ResidencyChoice,
    /// The most memory for weights, state and scratch on each device: bytes, or a size like 12GiB [default: what is free]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// The most tokens in a sequence [default: the model's own limit, as memory allows for serve; 4096 for inspect, 8192 for chat]
    #[arg(short, long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// Tokens to draft at a time when generating; 0 is off [default: as many as pay]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=Drafts::MOST as i64))]
    draft: Option<u8>,
    /// CPU threads [default: all]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(Clone)]
enum Place {
    Device(DeviceChoice),
    Worker(String),
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum DtypeChoice {
    #[default]
    Auto,
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheChoice {
    F32,
    Bf16,
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum OpsChoice {
    #[default]
    Auto,
    Native,
    Composable,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum ResidencyChoice {
    #[default]
    Keep,
    Expand,
}

impl ModelOptions {
    pub fn context(&self) -> Option<usize> {
        self.context.map(NonZeroUsize::get)
    }

    /// The pool that `serve` takes for this many sequences.
    pub fn pool(&self, sequences: usize) -> PoolOptions {
        let mut pool = PoolOptions::default();
        pool.sequences = sequences;
        pool.context = self.context();
        pool
    }

    /// The model's hub name, or the last part of its path without `.gguf`.
    pub fn name(&self) -> String {
        let Ok(real) = self.model.canonicalize() else { return self.model.display().to_string() };
        // The link's own name, since the hub's cache names files by their hashes. `.` has none.
        let last = Path::new(self.model.file_name().or(real.file_name()).unwrap_or_default());
        let name = if real.is_file() { last.file_stem() } else { last.file_name() };
        name.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The model's folder or file, after any download.
    pub fn path(&self, files: Files) -> Result<PathBuf> {
        self.path_of(&self.model, files)
    }

    /// The folder or file of any path or hub name, after any download.
    pub fn path_of(&self, path: &Path, files: Files) -> Result<PathBuf> {
        if path.exists() {
            return Ok(path.to_owned());
        }
        // `models/typo` is more likely a mistyped path than a name, if `models` is a folder.
        let is_path = path.iter().next().is_some_and(|first| Path::new(first).is_dir())
            || (path.iter().count() == 2 && path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")));
        let name = path.to_str().filter(|name| hub::is_model_name(name) && !is_path);
        let name = name.with_context(|| format!("{}: no such folder or file", path.display()))?;
        progress::download(|report| hub::fetch(name, files, report))
    }

    /// Applies `--threads`.
    pub fn start_threads(&self) -> Result<()> {
        if let Some(threads) = self.threads {
            rayon::ThreadPoolBuilder::new()
                .num_threads(threads.get())
                .build_global()
                .context("cannot start the threads")?;
        }
        Ok(())
    }

    /// Where the model is, and how to load it. The device comes first, so that an absent one costs no download.
    pub fn prepare(&self) -> Result<(PathBuf, LoadOptions)> {
        self.start_threads()?;
        let (mut devices, mut workers) = (Vec::new(), Vec::new());
        for place in &self.device {
            match place {
                Place::Device(device) => devices.push(device.open()?),
                Place::Worker(address) => workers.push(address.as_str()),
            }
        }
        let (first, more) = devices.split_first().context("name a device here too, as in cpu,remote:HOST:PORT")?;
        let mut options = LoadOptions::new(first).with_more_devices(more).with_workers(&workers);
        options.cpu_experts = self.cpu_experts.unwrap_or_default();
        options.expert_cache = self.expert_cache.unwrap_or_default();
        options.dtype = match self.dtype {
            DtypeChoice::Auto => None,
            DtypeChoice::F32 => Some(DType::F32),
            DtypeChoice::Bf16 => Some(DType::BF16),
            DtypeChoice::F16 => Some(DType::F16),
        };
        options.cache_type = self.cache_type.map(|choice| match choice {
            CacheChoice::F32 => CacheType::Float(DType::F32),
            CacheChoice::Bf16 => CacheType::Float(DType::BF16),
            CacheChoice::F16 => CacheType::Float(DType::F16),
            CacheChoice::Q8_0 => CacheType::Q8_0,
        });
        options.ops = Ops::new(match self.ops {
            OpsChoice::Auto => Policy::Auto,
            OpsChoice::Native => Policy::Native,
            OpsChoice::Composable => Policy::Composable,
        });
        options.residency = match self.residency {
            ResidencyChoice::Keep => Residency::Keep,
            ResidencyChoice::Expand => Residency::Expand,
        };
        options.drafts = self.draft.map_or(Drafts::Auto, |count| Drafts::Fixed(count.into()));
        options.lora.clone_from(&self.lora);
        options.memory_limit = self.memory_limit.map(|limit| limit.0);
        let path = self.path(Files::All)?;
        crate::devices::announce(&devices);
        Ok((path, options))
    }

    /// [`prepare`](Self::prepare) for a command that only scores text, and so needs no draft head.
    pub fn prepare_to_score(&self) -> Result<(PathBuf, LoadOptions)> {
        self.prepare().map(|(path, options)| (path, options.with_drafts(Drafts::Fixed(0))))
    }

    /// `needed` tokens, if they fit `--context`.
    pub fn fit(&self, needed: usize) -> Result<usize> {
        match self.context() {
            Some(context) if needed > context => bail!("{needed} tokens do not fit the context of {context}"),
            _ => Ok(needed),
        }
    }
}

fn place(text: &str) -> Result<Place> {
    let Some(address) = text.strip_prefix("remote:") else { return Ok(Place::Device(text.parse()?)) };
    let has_port = address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    has_port.then(|| Place::Worker(address.into())).context("use remote:HOST:PORT")
}

fn cpu_experts(text: &str) -> Result<CpuExperts> {
    if text == "all" {
        return Ok(CpuExperts::ALL);
    }
    text.parse().ok().map(CpuExperts::Layers).context("use a number of layers, or all")
}

fn expert_cache(text: &str) -> Result<ExpertCacheSize> {
    if text == "off" {
        return Ok(ExpertCacheSize::Off);
    }
    text.parse().ok().map(|ByteSize(bytes)| ExpertCacheSize::Bytes(bytes)).context("use a size like 8GiB, or off")
}

/// A text argument, or standard input for `-`.
pub fn text_or_stdin(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let text = std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?;
    Ok(strip_bom(&text).to_owned())
}
