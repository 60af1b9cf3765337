use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use burn::module::{Content, DisplaySettings, Module, ModuleDisplay};
use burn::tensor::{DType, Device, StreamId, Tensor};
use burn_moe_checkpoint::MappedFiles;
use burn_moe_common::{Architecture, Checkpoint, LanguageModel, Loader, Pass, Share, State, Tape, stage};
use burn_moe_rocm::{CacheUse, Counted, DeviceInfo, ExpertCache, PageTable, Place};
use serde_json::Value;

use crate::families::architecture_key;
use crate::remote::Workers;
use crate::session::DryRunSizes;
use crate::turn::{Turn, in_turn};
use crate::{BuiltIn, Drafts, Error, Implementation, LoadOptions, Ops, Plan, Result};

/// A model of any built-in architecture, or of [your own](crate::architecture). It is immutable, and a Burn module: it
/// can be moved with `to_device`, saved with Burn's own store, and [trained](Self::loss).
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct Model<A = BuiltIn> {
    network: Counted<A>,
    #[module(skip)]
    runtime: Runtime,
}

/// What running a model needs besides its layers.
#[derive(Clone, Debug)]
pub(crate) struct Runtime {
    pub plan: Plan,
    pub ops: Ops,
    pub dry_run_sizes: DryRunSizes,
    workers: Workers,
    architecture: String,
    /// The stream of the thread that built the model, on which all its work goes.
    stream: StreamId,
    /// Whether layers read their inputs back, for an importance matrix.
    is_tapped: bool,
    files: MappedFiles,
    /// The checkpoint that it was built from, unless that was only a `config.json`.
    pub source: Option<PathBuf>,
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

impl Model {
    /// Loads a folder in Hugging Face layout, or a GGUF file. Every tensor is checked, and
    /// so is the model's size, before any is uploaded.
    ///
    /// On the CPU, weights may stay mapped. If their file is then written to, every pass fails with its name. A
    /// program should call [`burn_moe_checkpoint::catch_bus_errors`] to survive a file that shrinks during a pass.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::load_as(path, options)
    }

    /// [`load`](Self::load), for an [architecture of your own](crate::architecture).
    pub fn load_as<A: Architecture>(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model<A>> {
        Model::open_and_upload(path.as_ref(), options, &mut |_| ControlFlow::Continue(()))
    }

    /// [`load`](Self::load), calling `progress` after each tensor. If that breaks, the load ends with
    /// [`Error::Cancelled`]. It is called while the load has its turn on the GPU, so it must not run a model.
    pub fn load_with_progress(
        path: impl AsRef<Path>,
        options: &LoadOptions,
        mut progress: impl FnMut(LoadProgress) -> ControlFlow<()>,
    ) -> Result<Self> {
        Self::open_and_upload(path.as_ref(), options, &mut progress)
    }

    /// Checks a checkpoint and makes its [`plan`](Self::plan), but reads no weight until it is used. This is
    /// also the model to load the record of a GGUF or quantised one into.
    pub fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::open_as(path, options)
    }

    /// [`open`](Self::open), for an [architecture of your own](crate::architecture).
    pub fn open_as<A: Architecture>(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model<A>> {
        if !options.workers.is_empty() {
            return Model::open_beside_workers(path.as_ref(), options);
        }
        let checkpoint = Checkpoint::open(path)?;
        let loader = Loader::new(&checkpoint, options)?;
        let build = || Model::build(checkpoint.config(), &checkpoint.config_file(), loader, options);
        let mut model = checkpoint.files().while_unchanged(build)?;
        model.runtime.files = checkpoint.files().clone();
        model.runtime.source = std::path::absolute(checkpoint.path()).ok();
        Ok(model)
    }

    /// The model that a `config.json` describes, with zeros for weights, to load a Burn record into.
    /// The zeros take no memory unless they are used.
    pub fn empty(config: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let file = config.as_ref();
        if !options.workers.is_empty() {
            return Err(Error::Input("workers need a checkpoint, and take no record".into()));
        }
        Self::build(&burn_moe_checkpoint::read_json(file)?, file, Loader::empty(options)?, options)
    }
}

impl<A: Architecture> Model<A> {
    fn build(config: &Value, file: &Path, loader: Loader, options: &LoadOptions) -> Result<Self> {
        let ops = loader.ops();
        let stream = StreamId::current();
        let architecture = config[architecture_key(loader.gguf().is_some())].as_str().unwrap_or_default().to_owned();
        let devices = [std::slice::from_ref(&options.device), &options.more_devices].concat();
        let planned = in_turn(Turn::Devices, &devices, stream, || A::plan(config, loader));
        let (network, plan) = planned.map_err(|error| error.in_file(file))?;
        let dry_run_sizes = DryRunSizes::default();
        let (is_tapped, files) = (options.recorder.is_some(), MappedFiles::default());
        let runtime = Runtime {
            plan,
            ops,
            dry_run_sizes,
            workers: Workers::default(),
            architecture,
            stream,
            is_tapped,
            files,
            source: None,
        };
        Ok(Self { network: Counted(network), runtime })
    }

    fn open_beside_workers(path: &Path, options: &LoadOptions) -> Result<Self> {
        if options.recorder.is_some() {
            return Err(Error::Input("an importance matrix cannot be made through workers".into()));
        } else if let Drafts::Fixed(1..) = options.drafts {
            return Err(Error::Input("a model cannot draft through workers".into()));
        }
        let mut here = options.clone().with_workers(&[]).with_drafts(Drafts::Fixed(0));
        let whole = Model::open_as::<A>(path, &here)?;
        let divide = |memory: &[u64]| whole.plan().divide_among(whole.network(), memory);
        let (workers, layers) = Workers::connect(path, options, divide)?;
        drop(whole);
        here.share = (!workers.links.is_empty()).then_some(Share { layers: 0..layers, has_vocabulary: true });
        let mut model = Model::open_as(path, &here)?;
        model.runtime.plan.notes.extend(workers.notes());
        model.runtime.workers = workers;
        Ok(model)
    }

    fn open_and_upload(
        path: &Path,
        options: &LoadOptions,
        progress: &mut dyn FnMut(LoadProgress) -> ControlFlow<()>,
    ) -> Result<Self> {
        match Model::open_as(path, options)?.upload(&mut *progress) {
            Err(Error::Model(error)) if let Some(options) = options.without_cache(&error) => {
                Self::open_and_upload(path, &options, progress)
            }
            loaded => loaded,
        }
    }

    fn upload(self, mut progress: impl FnMut(LoadProgress) -> ControlFlow<()>) -> Result<Self> {
        let Runtime { plan, files, .. } = &self.runtime;
        let total = plan.weight_bytes();
        let go_on = |done: u64| progress(LoadProgress { done, total }).is_continue() && files.check().is_ok();
        let upload = || Ok(plan.upload_while(&self.network.0, go_on)?);
        let whole = self.runtime.workers.load_beside(|| self.erased().with_weights(Turn::Devices, upload))?;
        files.release_pages();
        if whole { Ok(self) } else { Err(Error::Cancelled) }
    }

    /// The checkpoint's own name for its architecture.
    pub fn architecture(&self) -> &str {
        &self.runtime.architecture
    }

    /// What was decided when the model was built.
    pub fn plan(&self) -> &Plan {
        &self.runtime.plan
    }

    /// The number of logits for each token.
    pub fn vocab_size(&self) -> usize {
        self.erased().vocab_size()
    }

    /// The longest sequence that it can take.
    pub fn max_context(&self) -> usize {
        self.erased().max_context()
    }

    /// Whether it drafts with a head of its own.
    pub fn has_draft_head(&self) -> bool {
        self.network.0.draft_head().is_some()
    }

    /// The dtype of its activations.
    pub fn dtype(&self) -> DType {
        self.network.0.vocabulary().dtype()
    }

    /// Its device, or the first of several.
    pub fn device(&self) -> Device {
        self.erased().device()
    }

    /// How its caches of experts have done since it was loaded, if it has any. This waits for the GPU.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn expert_cache_use(&self) -> Result<Option<CacheUse>> {
        self.erased().expert_cache_use()
    }

    /// Fails if workers hold some of its layers, since `purpose` needs them all here.
    pub(crate) fn require_whole(&self, purpose: &str) -> Result<()> {
        match self.plan().share() {
            Some(_) => {
                Err(Error::Input(format!("{purpose} needs the whole model, but workers hold some of its layers")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn network(&self) -> &A {
        &self.network.0
    }

    /// A model that differs from this one in its layers.
    pub(crate) fn with_network(&self, network: A, plan: Plan) -> Self {
        Self {
            network: Counted(network),
            runtime: Runtime { plan, dry_run_sizes: DryRunSizes::default(), ..self.runtime.clone() },
        }
    }

    pub(crate) fn erased(&self) -> ModelRef<'_> {
        ModelRef { network: &self.network.0, runtime: &self.runtime }
    }
}

impl<A: Module + ModuleDisplay> ModuleDisplay for Model<A> {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        DisplaySettings::new().with_new_line_after_attribute(false).optional()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        let Runtime { architecture, plan, .. } = &self.runtime;
        let devices: Vec<String> = self.devices().iter().map(burn_moe_rocm::device_name).collect();
        let weights = bytesize::ByteSize(plan.weight_bytes()).to_string();
        let content = content.add("architecture", architecture).add("weights", &weights);
        content.add("dtype", plan.dtype.name()).add("devices", &devices.join(" and ")).optional()
    }
}

/// A borrowed [`Model`] whose architecture is not part of its type.
#[derive(Clone, Copy)]
pub(crate) struct ModelRef<'m> {
    pub network: &'m dyn LanguageModel,
    pub runtime: &'m Runtime,
}

impl<'m> ModelRef<'m> {
    /// The workers that hold some of its layers, if any do.
    pub fn workers(self) -> Option<&'m Workers> {
        Some(&self.runtime.workers).filter(|workers| !workers.links.is_empty())
    }

    /// What sets the size of its passes. Through workers, each step waits for the host, and a pass is several pieces.
    pub fn pacing(self) -> DeviceInfo {
        let mut device = DeviceInfo::of(&self.device());
        if self.workers().is_some() {
            (device.queued_steps, device.prefill_tokens) = (1, Pass::MAX_TOKENS);
        }
        device
    }

    /// [`Pass::paged`]. On a worker it starts from a residual stream.
    pub fn pass(self, tokens: &[(u32, Place)], pages: Option<&PageTable>, kept: Option<&[usize]>) -> Result<Pass> {
        let pass = Pass::paged(tokens, pages, kept, &self.device())?;
        Ok(match self.runtime.plan.share() {
            Some(Share { has_vocabulary: false, .. }) => {
                pass.with_stream(self.network.config().hidden_size, self.network.vocabulary().dtype())
            }
            _ => pass,
        })
    }

    pub fn vocab_size(self) -> usize {
        self.network.config().vocab_size
    }

    pub fn max_context(self) -> usize {
        self.network.config().max_position_embeddings
    }

    pub fn device(self) -> Device {
        self.network.vocabulary().device()
    }

    pub fn in_turn<T>(self, turn: Turn, work: impl FnOnce() -> T) -> T {
        in_turn(turn, &stage::devices(self.network), self.runtime.stream, work)
    }

    /// Runs `work`, which reads the weights, in its turn. Fails if a mapped file changed before or during it.
    pub fn with_weights<T>(self, turn: Turn, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.in_turn(turn, || self.runtime.files.while_unchanged(work))
    }

    /// Launches a whole pass, and returns its logits. If `taped`, also what it leaves for drafting.
    pub fn forward(self, pass: &Pass, state: &mut State, taped: bool) -> Result<(Tensor<2>, Tape)> {
        state.tape = taped.then(Tape::default);
        let logits = if DeviceInfo::of(&self.device()).is_host {
            // On one of the pool's threads, since from outside it every op would put this thread to sleep and wake it.
            rayon::scope(|_| self.network.forward(pass, state))
        } else {
            self.network.forward(pass, state)
        };
        let tape = state.tape.take().unwrap_or_default();
        Ok((logits?, tape))
    }

    pub fn has_expert_cache(self) -> bool {
        self.runtime.plan.expert_caches().next().is_some()
    }

    pub fn expert_cache_use(self) -> Result<Option<CacheUse>> {
        let read = || self.runtime.plan.expert_caches().map(ExpertCache::usage).sum::<burn_moe_rocm::Result<_>>();
        let counts = self.has_expert_cache().then(|| self.in_turn(Turn::Devices, read));
        Ok(counts.transpose().map_err(burn_moe_common::Error::from)?)
    }

    /// Whether a pass is all GPU kernels. Composable ops and taps read back to the host, which a graph cannot hold.
    pub fn can_be_captured(self) -> bool {
        let Runtime { plan, ops, is_tapped, .. } = self.runtime;
        let dtype = self.network.vocabulary().dtype();
        let on_gpu = |op, device| matches!(ops.implementation(op, None, dtype, device), Ok(Implementation::Gpu));
        !is_tapped
            && !self.device().is_autodiff()
            && stage::devices(self.network).iter().all(|device| plan.ops.iter().all(|&op| on_gpu(op, device)))
    }
}
