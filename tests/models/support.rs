use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device};
use burn_moe::{DeviceChoice, LoadOptions, Logits, Model, Ops, Policy, Schedule, Session};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const FIXTURES: [&str; 7] =
    ["granite_moe", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "deepseek_v2_lite", "deepseek_v2"];

/// Makes a test of `fn(&On)` for each named implementation. Those after the bar are ignored, for the reason given.
macro_rules! tests {
    ($case:ident on [$($always:ident)* | $($ignored:ident)*]) => { tests!($case on [$($always)* | $($ignored)*], "needs a GPU"); };
    ($case:ident on [$($always:ident)* | $($ignored:ident)*], $reason:literal) => {
        mod $case {
            $(#[test]
            fn $always() {
                super::$case(&$crate::support::On::$always());
            })*
            $(#[test]
            #[ignore = $reason]
            fn $ignored() {
                super::$case(&$crate::support::On::$ignored());
            })*
        }
    };
}

/// An implementation.
pub struct On {
    pub device: Device,
    pub ops: Ops,
}

impl On {
    pub fn cpu_native() -> Self {
        Self { device: Device::flex(), ops: Ops::new(Policy::Native) }
    }

    pub fn cpu_composable() -> Self {
        Self { ops: Ops::new(Policy::Composable), ..Self::cpu_native() }
    }

    pub fn gpu_native() -> Self {
        let choice = std::env::var("BURN_MOE_DEVICE").map_or(DeviceChoice::Auto, |name| name.parse().unwrap());
        let device = choice.open().unwrap();
        assert_ne!(device, Device::flex(), "no GPU, or no GPU feature");
        Self { device, ..Self::cpu_native() }
    }

    pub fn gpu_direct() -> Self {
        Self { ops: Ops::new(Policy::Native).with_schedule(Schedule::Direct), ..Self::gpu_native() }
    }

    pub fn gpu_tiled() -> Self {
        Self { ops: Ops::new(Policy::Native).with_schedule(Schedule::Tiled), ..Self::gpu_native() }
    }

    pub fn gpu_composable() -> Self {
        Self { ops: Ops::new(Policy::Composable), ..Self::gpu_native() }
    }

    /// Those of `dtypes` that its device has.
    pub fn among<const N: usize>(&self, dtypes: [DType; N]) -> impl Iterator<Item = DType> {
        dtypes.into_iter().filter(|&dtype| self.device.supports_dtype(dtype))
    }

    /// BF16 if its device has it.
    pub fn half(&self) -> DType {
        self.among([DType::BF16]).next().unwrap_or(DType::F16)
    }

    pub fn options(&self, dtype: DType) -> LoadOptions {
        LoadOptions::new(&self.device).with_dtype(dtype).with_ops(self.ops)
    }

    pub fn load(&self, folder: &Path, dtype: DType) -> Model {
        Model::load(folder, &self.options(dtype)).unwrap()
    }

    /// Checks a model's logits in one pass, and 1 and 7 tokens at a time.
    ///
    /// F32 must be within 1e-3 everywhere. Half precision can flip a router's choice, so there the
    /// median over positions counts; and so it does where Burn's own F32 product may be TF32.
    pub fn check_logits(&self, folder: &Path, dtype: DType) {
        self.check_model(&self.load(folder, dtype), Reference::of(folder), folder);
    }

    /// The same for a model that came from `path`.
    pub fn check_model(&self, model: &Model, reference: Reference, path: &Path) {
        let may_be_tf32 = self.device != Device::flex() && self.ops == Ops::new(Policy::Composable);
        self.compare(model, reference, path, model.dtype() == DType::F32 && !may_be_tf32);
    }

    /// Loads with no dtype. That allows relaxed products, so the limit is half precision's on every device.
    pub fn check_auto(&self, path: &Path, reference: Reference) {
        let model = Model::load(path, &LoadOptions::new(&self.device).with_ops(self.ops)).unwrap();
        self.compare(&model, reference, path, false);
    }

    fn compare(&self, model: &Model, mut reference: Reference, path: &Path, exact: bool) {
        let dtype = model.dtype();
        // An interpreted device has time for only the start of a prompt, which still spans two chunks of the delta rule.
        if is_interpreted() {
            reference.ids.truncate(21);
            reference.logits.truncate(21 * model.vocab_size());
        }
        let (on_gpu, composable) = (self.device != Device::flex(), self.ops == Ops::new(Policy::Composable));
        for step in [reference.ids.len(), 1, 7] {
            let mut session = Session::new(model, 1, reference.ids.len()).unwrap();
            let feed = |ids| session.feed(&[(0, ids)], Logits::All).unwrap();
            let logits: Vec<f32> = reference.ids.chunks(step).flat_map(feed).collect();
            let errors = sorted_errors(&logits, &reference.logits, model.vocab_size());
            let (median, largest) = (errors[errors.len() / 2], errors[errors.len() - 1]);
            let case =
                format!("{}, {dtype:?}, step {step}: median {median:.1e}, largest {largest:.1e}", path.display());
            println!("{case}");
            assert!(if exact { largest < 1e-3 } else { median < 0.3 && largest.is_finite() }, "{case}");
            if step == 1 {
                assert_eq!(session.decodes_as_graph(), on_gpu && !composable, "{case}");
            }
        }
    }
}

/// The largest error at each position, in rising order. NaN counts as infinite.
pub fn sorted_errors(found: &[f32], expected: &[f32], vocabulary: usize) -> Vec<f32> {
    assert_eq!(found.len(), expected.len());
    let errors: Vec<f32> =
        found.iter().zip(expected).map(|(found, expected)| (found - expected).abs().min(f32::INFINITY)).collect();
    let mut largest: Vec<f32> = errors.chunks(vocabulary).map(|row| row.iter().copied().fold(0.0, f32::max)).collect();
    largest.sort_by(f32::total_cmp);
    largest
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    let error = sorted_errors(found, expected, found.len())[0];
    assert!(error < 1e-3, "off by {error}");
}

#[track_caller]
pub fn assert_refused(path: &Path, parts: &[&str]) {
    let message = Model::load(path, &On::cpu_native().options(DType::F32)).unwrap_err().to_string();
    assert!(!message.contains('\n') && parts.iter().all(|part| message.contains(part)), "{message}");
}

pub fn all_logits(model: &Model, ids: &[u32]) -> Vec<f32> {
    Session::new(model, 1, ids.len()).unwrap().feed(&[(0, ids)], Logits::All).unwrap()
}

/// Relative to the package, where cargo runs tests, so that a test program can run on another machine.
pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

pub fn is_interpreted() -> bool {
    std::env::var_os("AMD_INTERPRETER_TARGET").is_some()
}

pub fn data() -> PathBuf {
    std::env::var_os("BURN_MOE_DATA").expect("BURN_MOE_DATA must name the test data").into()
}

/// What transformers gave for a checkpoint.
pub struct Reference {
    pub ids: Vec<u32>,
    pub logits: Vec<f32>,
    pub greedy_ids: Vec<u32>,
}

impl Reference {
    pub fn of(folder: &Path) -> Self {
        Self::in_file(&folder.join("reference.safetensors"))
    }

    pub fn in_file(path: &Path) -> Self {
        let tensors = read_tensors(path);
        let greedy_ids = tensors.get("greedy_ids").map(Stored::ids).unwrap_or_default();
        Self { ids: tensors["input_ids"].ids(), logits: tensors["logits"].floats(), greedy_ids }
    }
}

#[derive(Clone)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn ids(&self) -> Vec<u32> {
        self.bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32).collect()
    }

    pub fn floats(&self) -> Vec<f32> {
        self.bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    }
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn read_tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let own =
        |view: TensorView| Stored { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, own(view))).collect()
}

pub fn write_tensors(path: &Path, tensors: &Tensors) {
    let views =
        tensors.iter().map(|(name, it)| (name, TensorView::new(it.dtype, it.shape.clone(), &it.bytes).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}

/// A copy of a fixture, to be changed.
pub struct Copy(TempDir);

impl std::ops::Deref for Copy {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.path()
    }
}

impl Copy {
    pub fn of(name: &str) -> Self {
        Self::of_folder(&fixture(name))
    }

    pub fn of_folder(original: &Path) -> Self {
        let folder = tempfile::Builder::new().prefix("модель copy ").tempdir().unwrap();
        for file in fs::read_dir(original).unwrap().map(Result::unwrap) {
            fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn edit_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let path = self.path().join(file);
        let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut json);
        fs::write(path, json.to_string()).unwrap();
        self
    }

    /// Leaves the weights in one file.
    pub fn edit_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = Tensors::new();
        for file in fs::read_dir(self.path()).unwrap().map(|file| file.unwrap().path()) {
            if file.file_name().unwrap().to_string_lossy().starts_with("model") {
                if file.extension().is_some_and(|extension| extension == "safetensors") {
                    tensors.extend(read_tensors(&file));
                }
                fs::remove_file(file).unwrap();
            }
        }
        edit(&mut tensors);
        write_tensors(&self.path().join("model.safetensors"), &tensors);
        self
    }
}
