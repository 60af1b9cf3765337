//! Each of our readers as a function of some bytes, for the fuzzer and for the seeded tests in `tests/models`.
//!
//! A reader may refuse anything, in one line. It must not panic, and what it accepts must run.

use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device, Tensor};
use burn_moe::eval::{ItemFile, read_text};
use burn_moe::{LoadOptions, Logits, Model, Residency, Session, Tokenizer};
use burn_moe_common::{Checkpoint, Loader, Role};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

const PLAIN: [&str; 7] =
    ["granite_moe", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "deepseek_v2_lite", "deepseek_v2"];
const QUANTISED: [&str; 8] = [
    "awq",
    "compressed_tensors",
    "compressed_tensors_mxfp4",
    "fp8",
    "gptq",
    "gptq_desc_act",
    "quark_mxfp4",
    "quark_mxfp6",
];
const GGUF: [&str; 3] = ["granite_moe", "qwen3_5_moe", "deepseek_v2_lite"];
/// The last part of the name of each tensor that a packer may write.
const PARTS: [&str; 12] = [
    "weight",
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_scale_inv",
    "weight_shape",
    "bias",
];
/// Long enough for the CPU's tiled attention, with a remainder after each size of tile.
const PROMPT: [u32; 11] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10];
const CONTEXT: usize = PROMPT.len() + 1;
const DTYPES: [Dtype; 7] = [Dtype::I32, Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::U8, Dtype::F8_E4M3, Dtype::I64];

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Reader {
    read: fn(&Self, &[u8]) -> Result,
    /// Inputs that it accepts.
    pub seeds: Vec<Vec<u8>>,
    folder: TempDir,
    tokenizer: Tokenizer,
}

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

fn models() -> Vec<PathBuf> {
    PLAIN.map(fixture).into_iter().chain(QUANTISED.map(|name| fixture("quantised").join(name))).collect()
}

impl Reader {
    pub const NAMES: [&str; 4] = ["gguf", "config", "packing", "evaluation"];

    pub fn new(name: &str) -> Option<Self> {
        let (folder, tokenizer) = (tempfile::tempdir().unwrap(), Tokenizer::load(fixture("qwen3")).unwrap());
        let (read, seeds): (fn(&Self, &[u8]) -> Result, _) = match name {
            "gguf" => (Self::gguf, GGUF.map(gguf_header).into()),
            "config" => (
                Self::config,
                models().iter().zip(0..).map(|(model, at)| copy_model(model, at, folder.path())).collect(),
            ),
            "packing" => (Self::packing, (0..).zip(QUANTISED).map(|(at, name)| describe_packing(at, name)).collect()),
            "evaluation" => {
                let line = "{\"context\": \"Two and two\", \"choices\": [\"four\", \"f\\u00fcnf\"], \"answer\": 0}";
                let benchmarks = r#"[
                    {"activity_label": "A", "ctx_a": "b [title] c", "ctx_b": "d", "endings": ["[step] e"], "label": "0"},
                    {"question": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answerKey": "B"},
                    {"subject": "a_b", "question": "c", "choices": ["d", "e"], "answer": 1}
                ]"#;
                let untidy = format!("\u{feff}{line}\r\n\r\n{line}\n");
                (Self::evaluation, vec![line.into(), untidy.into(), benchmarks.into()])
            }
            _ => return None,
        };
        Some(Self { read, seeds, folder, tokenizer })
    }

    pub fn accepts(&self, input: &[u8]) -> bool {
        let Err(error) = (self.read)(self, input) else { return true };
        assert!(!error.to_string().contains('\n'), "{error}");
        false
    }

    /// The input is a header. Zeros follow it.
    fn gguf(&self, input: &[u8]) -> Result {
        let path = self.folder.path().join("model.gguf");
        fs::write(&path, input)?;
        fs::File::options().write(true).open(&path)?.set_len(input.len() as u64 + (1 << 20))?;
        let text = Tokenizer::load(&path).and_then(|it| it.decode(&it.encode("The three é", true)?));
        run(&path).and(text.map(drop).map_err(Into::into))
    }

    /// The first byte picks a model's weights, and the rest is their `config.json`.
    fn config(&self, input: &[u8]) -> Result {
        let (&which, config) = input.split_first().ok_or("empty")?;
        let folder = self.folder.path().join((usize::from(which) % self.seeds.len()).to_string());
        fs::write(folder.join("config.json"), config)?;
        run(&folder)
    }

    /// The input picks a packer, then gives a matrix's shape, then `[part, dtype, rank, sizes…, byte]` for each of its
    /// tensors. Kept and expanded, it must have the same values.
    fn packing(&self, input: &[u8]) -> Result {
        let (&[which, out, depth], tensors) = input.split_first_chunk().ok_or("short")?;
        let ([out, depth], folder) = ([out, depth].map(|size| usize::from(size).max(1)), self.folder.path());
        let config = fixture("quantised").join(QUANTISED[usize::from(which) % QUANTISED.len()]).join("config.json");
        fs::write(folder.join("config.json"), fs::read(config)?)?;
        let stored = tensors.as_chunks().0.iter().take(6).map(|&[part, dtype, rank, rows, columns, byte]| {
            let (dtype, shape) = (DTYPES[usize::from(dtype) % DTYPES.len()], [rows, columns].map(usize::from));
            let shape = shape[..usize::from(rank) % 3].to_vec();
            let count = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            let bytes: Vec<u8> = (0..count).map(|at| (at as u8).wrapping_mul(byte) & 0x3f).collect();
            (format!("m.{}", PARTS[usize::from(part) % PARTS.len()]), (dtype, shape, bytes))
        });
        let stored: std::collections::BTreeMap<_, _> = stored.collect();
        let views = stored
            .iter()
            .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        fs::write(folder.join("model.safetensors"), safetensors::serialize(views, None)?)?;

        let (checkpoint, device) = (Checkpoint::open(folder)?, Device::flex());
        let values = |residency| -> Result<Vec<f32>> {
            let mut loader = Loader::new(&checkpoint, &options().with_residency(residency))?;
            let weight = loader.matrix("m.weight", [out, depth], Role::Embedding)?;
            Ok(loader.ops().embedding(Tensor::arange(0..out as i64, &device), &weight)?.into_data().iter().collect())
        };
        let (kept, expanded) = (values(Residency::Keep)?, values(Residency::Expand).unwrap());
        assert!(kept.iter().zip(&expanded).all(|(a, b)| a == b || a.is_nan() && b.is_nan()));
        Ok(())
    }

    fn evaluation(&self, input: &[u8]) -> Result {
        let path = self.folder.path().join("items.jsonl");
        fs::write(&path, input)?;
        self.tokenizer.encode(&read_text(&path)?, true)?;
        Ok(ItemFile::read(&path)?.items(&self.tokenizer).map(drop)?)
    }
}

fn options() -> LoadOptions {
    LoadOptions::new(&Device::flex()).with_dtype(DType::F32).with_memory_limit(1 << 30).with_room_for(1, CONTEXT)
}

/// A prompt and a decode step, which take different kernels.
fn run(path: &Path) -> Result {
    let model = Model::load(path, &options())?;
    let mut session = Session::new(&model, 1, CONTEXT)?;
    session.feed(&[(0, &PROMPT)], Logits::Last)?;
    Ok(session.feed(&[(0, &[0])], Logits::Last).map(drop)?)
}

fn gguf_header(name: &str) -> Vec<u8> {
    let path = fixture(name).join("model.gguf");
    let (checkpoint, mut bytes) = (Checkpoint::open(&path).unwrap(), fs::read(path).unwrap());
    let data: usize =
        checkpoint.names().map(|name| checkpoint.tensor(name).unwrap().bytes.len().next_multiple_of(32)).sum();
    bytes.truncate(bytes.len().next_multiple_of(32) - data);
    bytes
}

/// Returns the input that gives it its own `config.json`.
fn copy_model(model: &Path, number: u8, folder: &Path) -> Vec<u8> {
    let target = folder.join(number.to_string());
    fs::create_dir(&target).unwrap();
    for file in
        fs::read_dir(model).unwrap().flatten().filter(|file| file.file_name().to_string_lossy().contains("safetensors"))
    {
        fs::copy(file.path(), target.join(file.file_name())).unwrap();
    }
    let config: Value = serde_json::from_slice(&fs::read(model.join("config.json")).unwrap()).unwrap();
    [vec![number], config.to_string().into()].concat()
}

/// The input that stands for the tensors of one of its matrices.
fn describe_packing(number: u8, name: &str) -> Vec<u8> {
    let folder = fixture("quantised").join(name);
    let (plan, bytes) =
        (Model::open(&folder, &options()).unwrap().plan().clone(), fs::read(folder.join("model.safetensors")).unwrap());
    let is_quantised = |tensor: &&burn_moe::PlannedTensor| tensor.role == Role::Experts;
    let (matrix, shape) = &plan.tensors.iter().find(is_quantised).unwrap().stored[0];
    let (mut input, file) =
        (vec![number, shape[0] as u8, shape[1] as u8], safetensors::SafeTensors::deserialize(&bytes).unwrap());
    for (part, ending) in (0..).zip(PARTS) {
        let Ok(tensor) = file.tensor(&(matrix.trim_end_matches("weight").to_owned() + ending)) else { continue };
        let dtype = DTYPES.iter().position(|&dtype| dtype == tensor.dtype()).unwrap() as u8;
        let [rows, columns] = [0, 1].map(|axis| tensor.shape().get(axis).map_or(0, |&size| size as u8));
        input.extend([
            part,
            dtype,
            tensor.shape().len() as u8,
            rows,
            columns,
            if ending.ends_with("g_idx") { 0 } else { 7 },
        ]);
    }
    input
}
