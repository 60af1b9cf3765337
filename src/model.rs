use std::ops::ControlFlow;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, Device, Int, StreamId, Tensor};
use burn_moe_checkpoint::MappedFiles;
use burn_moe_common::{Architecture, Checkpoint, LanguageModel, Loader};
use burn_moe_deepseek_v2::DeepSeekV2;
use burn_moe_granite::GraniteMoe;
use burn_moe_qwen3::Qwen3;
use serde_json::Value;

use crate::session::DryRunSizes;
use crate::turn::in_turn;
use crate::{Error, Implementation, LoadOptions, Ops, Plan, Result};

/// A model of any supported architecture. It is immutable, and a Burn module: it can be moved with
/// `to_device`, and saved with Burn's own store.
#[derive(Module, Debug)]
pub struct Model {
    network: Network,
    #[module(skip)]
    plan: Plan,
    #[module(skip)]
    ops: Ops,
    #[module(skip)]
    architecture: String,
    /// That of the thread that built it.
    #[module(skip)]
    stream: StreamId,
    #[module(skip)]
    dry_run_sizes: DryRunSizes,
    #[module(skip)]
    files: MappedFiles,
}

/// How far the weights have come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadProgress {
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

#[derive(Module, Debug)]
enum Network {
    DeepSeekV2(DeepSeekV2),
    GraniteMoe(GraniteMoe),
    Qwen3(Qwen3),
}

impl Network {
    fn plan(config: &Value, loader: Loader) -> burn_moe_common::Result<(Self, Plan)> {
        let key = architecture_key(&loader);
        let (deepseek, qwen) = if loader.gguf().is_some() {
            ("deepseek2", Qwen3::GGUF_ARCHITECTURES)
        } else {
            ("deepseek_v2", Qwen3::MODEL_TYPES)
        };
        match config[key].as_str() {
            Some(name) if name == deepseek => {
                DeepSeekV2::plan(config, loader).map(|(it, plan)| (Self::DeepSeekV2(it), plan))
            }
            Some("granitemoe") => GraniteMoe::plan(config, loader).map(|(it, plan)| (Self::GraniteMoe(it), plan)),
            Some(name) if qwen.contains(&name) => Qwen3::plan(config, loader).map(|(it, plan)| (Self::Qwen3(it), plan)),
            _ => Err(burn_moe_common::Error::Config(format!(
                "unknown architecture: {key} is {}, not one of {deepseek}, granitemoe, {}",
                config[key],
                qwen.join(", ")
            ))),
        }
    }

    fn as_dyn(&self) -> &dyn LanguageModel {
        match self {
            Self::DeepSeekV2(network) => network,
            Self::GraniteMoe(network) => network,
            Self::Qwen3(network) => network,
        }
    }
}

/// The setting that names the architecture.
fn architecture_key(loader: &Loader) -> &'static str {
    if loader.gguf().is_some() { "general.architecture" } else { "model_type" }
}

impl Model {
    /// Loads a folder in Hugging Face layout, or a GGUF file (feature `gguf`). Every tensor is checked, and
    /// so is the model's size, before any is uploaded.
    ///
    /// On the CPU, weights may stay mapped. If their file is then written to, every pass fails with its name. A
    /// program should call [`burn_moe_checkpoint::catch_bus_errors`] to survive a file that shrinks during a pass.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::load_with_progress(path, options, |_| ControlFlow::Continue(()))
    }

    /// The same, calling `progress` after each tensor. If that breaks, the load ends with [`Error::Cancelled`].
    /// It is called while the load has its turn on the GPU, so it must not run a model.
    pub fn load_with_progress(
        path: impl AsRef<Path>,
        options: &LoadOptions,
        mut progress: impl FnMut(LoadProgress) -> ControlFlow<()>,
    ) -> Result<Self> {
        let model = Self::open(path, options)?;
        let total = model.plan.weight_bytes();
        let go_on = |done: u64| progress(LoadProgress { done, total }).is_continue() && model.files.check().is_ok();
        let whole = model.with_weights(|| Ok(model.plan.upload_while(&model.network, go_on)?))?;
        if whole { Ok(model) } else { Err(Error::Cancelled) }
    }

    /// Checks a checkpoint and makes its [`plan`](Self::plan), but reads no weight until it is used. This is
    /// also the model to load the record of a GGUF or quantised one into.
    pub fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let loader = Loader::new(&checkpoint, options)?;
        let build = || Self::build(checkpoint.config(), &checkpoint.config_file(), loader, options);
        let model = checkpoint.files().while_unchanged(build)?;
        Ok(Self { files: checkpoint.files().clone(), ..model })
    }

    /// The model that a `config.json` describes, with zeros for weights, to load a Burn record into.
    /// The zeros take no memory unless they are used.
    pub fn empty(config: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::build(
            &burn_moe_checkpoint::read_json(config.as_ref())?,
            config.as_ref(),
            Loader::empty(options)?,
            options,
        )
    }

    fn build(config: &Value, file: &Path, loader: Loader, options: &LoadOptions) -> Result<Self> {
        let (ops, stream) = (loader.ops(), StreamId::current());
        let architecture = config[architecture_key(&loader)].as_str().unwrap_or_default().to_owned();
        let devices = [std::slice::from_ref(&options.device), &options.more_devices].concat();
        let planned = in_turn(&devices, stream, || Network::plan(config, loader));
        let (network, plan) = planned.map_err(|error| error.in_file(file))?;
        Ok(Self {
            network,
            plan,
            ops,
            architecture,
            stream,
            dry_run_sizes: DryRunSizes::default(),
            files: MappedFiles::default(),
        })
    }

    /// The checkpoint's own name for its architecture.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// What was decided when the model was built.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of logits for each token.
    pub fn vocab_size(&self) -> usize {
        self.network().config().vocab_size
    }

    /// The longest sequence that it can take.
    pub fn max_context(&self) -> usize {
        self.network().config().max_position_embeddings
    }

    /// The dtype of its activations.
    pub fn dtype(&self) -> DType {
        self.network().vocabulary().dtype()
    }

    /// Its device, or the first of several.
    pub fn device(&self) -> Device {
        self.network().vocabulary().device()
    }

    pub(crate) fn network(&self) -> &dyn LanguageModel {
        self.network.as_dyn()
    }

    pub(crate) fn dry_run_sizes(&self) -> &DryRunSizes {
        &self.dry_run_sizes
    }

    pub(crate) fn likeliest(&self, logits: Tensor<2>) -> Result<Tensor<1, Int>> {
        Ok(self.ops.argmax(logits).map_err(burn_moe_common::Error::from)?)
    }

    pub(crate) fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        in_turn(&self.network().stage_devices(), self.stream, work)
    }

    /// Runs `work`, which reads the weights, in its turn. Fails if a mapped file changed before or during it.
    pub(crate) fn with_weights<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.in_turn(|| self.files.while_unchanged(work))
    }

    /// Whether a pass is all GPU kernels. Composable ops read back to the host, which a graph cannot hold.
    pub(crate) fn can_be_captured(&self) -> bool {
        let on_gpu =
            |op, device| matches!(self.ops.implementation(op, None, self.dtype(), device), Ok(Implementation::Gpu));
        self.network().stage_devices().iter().all(|device| self.plan.ops.iter().all(|&op| on_gpu(op, device)))
    }
}
