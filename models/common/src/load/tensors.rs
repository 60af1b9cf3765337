//! A checkpoint's tensors by name: each is checked as it is taken, and none may be left over.

use std::collections::BTreeSet;

use burn_moe_checkpoint::{Checkpoint, Element, StoredTensor};
use burn_moe_rocm::Encoding;
use bytes::Bytes;

use super::matrix::{Data, Floats, Matrix};
use super::quantization_config::{Quantization, mlx};
use crate::{Error, Result};

#[derive(Debug)]
pub struct Tensors<'a> {
    pub checkpoint: &'a Checkpoint,
    pub quantization: Option<Quantization>,
    /// How many tensors were left out on purpose, by [`skip`](Self::skip).
    pub skipped: usize,
    seen: BTreeSet<String>,
}

impl<'a> Tensors<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let quantization = match checkpoint.names().any(|name| name.contains(".switch_mlp.")) {
            true => Err(mlx()),
            false => Quantization::from_json(checkpoint.config()),
        };
        let quantization = quantization.map_err(|error| error.in_file(&checkpoint.config_file()))?;
        // Older versions of ModelOpt keep their settings in a file of their own, and the tensors tell enough.
        let is_nvfp4 = || checkpoint.names().any(|name| name.ends_with(".weight_scale_2"));
        let quantization = quantization.or_else(|| is_nvfp4().then(Quantization::model_opt));
        // The scales of a quantised KV cache are ignored, since the cache is not quantised here.
        let of_cache = |name: &&str| {
            let kind = name.rsplit_once(".self_attn.").and_then(|(_, rest)| rest.rsplit('.').next()?.split_once('_'));
            matches!(kind, Some(("q" | "k" | "v" | "prob", "scale" | "zero_point" | "output_scale")))
        };
        let seen =
            checkpoint.names().filter(|name| quantization.is_some() && of_cache(name)).map(str::to_owned).collect();
        Ok(Self { checkpoint, quantization, skipped: 0, seen })
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensor(name).is_some()
    }

    pub fn skip(&mut self, prefix: &str) {
        let before = self.seen.len();
        self.seen.extend(self.checkpoint.names_with(prefix).map(str::to_owned));
        self.skipped += self.seen.len() - before;
    }

    pub fn skip_modules(&mut self, modules: &[&str]) {
        let before = self.seen.len();
        let within = self.checkpoint.names().filter(|name| name.split('.').any(|part| modules.contains(&part)));
        self.seen.extend(within.map(str::to_owned));
        self.skipped += self.seen.len() - before;
    }

    /// Takes a tensor that may be absent, without checking its dtype or shape.
    pub fn optional(&mut self, name: &str) -> Option<&'a StoredTensor> {
        let tensor = self.checkpoint.tensor(name)?;
        self.seen.insert(name.to_owned());
        Some(tensor)
    }

    pub fn required(&mut self, name: &str) -> Result<&'a StoredTensor> {
        self.optional(name).ok_or_else(|| self.fault(name, "is missing"))
    }

    fn shaped(&mut self, name: &str, shape: &[usize]) -> Result<&'a StoredTensor> {
        let tensor = self.required(name)?;
        // GGUF's writers keep or drop axes of length 1 as they please, and some flatten a stack of heads.
        let axes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let rows_are_whole = Floats::of(tensor).is_some() || tensor.shape.last() == shape.last();
        let flattened = matches!(*shape, [count, out, depth] if tensor.shape == [count * out, depth]);
        let same = flattened || rows_are_whole && axes(&tensor.shape) == axes(shape);
        if tensor.shape != shape && !(self.checkpoint.is_gguf() && same) {
            return Err(
                self.fault(name, &format!("has shape {:?}, but the configuration calls for {shape:?}", tensor.shape))
            );
        }
        Ok(tensor)
    }

    /// The bytes of a tensor of exactly this element and shape.
    pub fn bytes(&mut self, name: &str, element: Element, shape: &[usize]) -> Result<Bytes> {
        let found = &self.required(name)?.element;
        if *found != element {
            return Err(self.fault(name, &format!("is {found}, not {element}")));
        }
        Ok(self.shaped(name, shape)?.bytes.clone())
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Floats> {
        let tensor = self.required(name)?;
        let floats = Floats::of(tensor)
            .ok_or_else(|| self.fault(name, &format!("is {}, which is not supported", tensor.element)))?;
        self.shaped(name, shape).map(|_| floats)
    }

    /// Takes the weight `name` as a matrix whose rows are its last axis. It may be stored as floats, as GGML blocks, or
    /// as the several tensors of a quantised module.
    pub fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let depth = shape[shape.len() - 1];
        let rows = shape[..shape.len() - 1].iter().product();
        let blocks = |tensor: &StoredTensor| match tensor.element {
            Element::Blocks(name) => Encoding::BLOCKS.iter().copied().find(|encoding| encoding.to_string() == name),
            _ => None,
        };
        let data = if let Some(module) = self.quantised_module(name).filter(|_| shape.len() == 2) {
            self.quantised(module, [rows, depth])?
        } else if let Some(encoding) = self.checkpoint.tensor(name).and_then(blocks) {
            let bytes = self.shaped(name, shape)?.bytes.clone();
            let module = name.trim_end_matches(".weight");
            let scale = format!("{module}.scale");
            if encoding == Encoding::Nvfp4 && self.has(&scale) {
                // That is for quantised activations.
                self.optional(&format!("{module}.input_scale"));
                let experts = if shape.len() == 3 { shape[0] } else { 1 };
                let factors = self.floats(&scale, &[experts])?;
                Data::ScaledBlocks(bytes, (0..experts).map(|expert| factors.at(expert)).collect())
            } else {
                Data::Blocks(encoding, bytes)
            }
        } else {
            Data::Plain(self.floats(name, shape)?)
        };
        Ok(Matrix { rows, depth, data })
    }

    /// Fails if any tensor was neither taken nor skipped. A bias, a scale or a further layer would change the result,
    /// so none is dropped in silence.
    pub fn check_all_used(&self) -> Result<()> {
        let mut unused = self.checkpoint.names().filter(|name| !self.seen.contains(*name));
        let Some(first) = unused.next() else { return Ok(()) };
        Err(self.fault(
            first,
            &format!("(and {} more) has no place in the model that the configuration describes", unused.count()),
        ))
    }

    pub fn fault(&self, name: &str, problem: &str) -> Error {
        let path = self.checkpoint.tensor(name).map_or(self.checkpoint.path(), |tensor| &tensor.file);
        Error::Tensor { path: path.to_owned(), name: name.escape_debug().to_string(), problem: problem.to_owned() }
    }
}
