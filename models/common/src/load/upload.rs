//! Lazy parameters, and filling them. Weights get allocations of their own size, outside the pools that
//! activations share.

use std::collections::HashSet;

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_moe_checkpoint::one_line;
use burn_moe_rocm::{DeviceInfo, ExpertCache};
use bytesize::ByteSize;

use super::Plan;
use super::source::Source;
use crate::{Architecture, Error, Result};

/// A float parameter that is read and uploaded when it is first used.
pub fn floats<const D: usize>(
    shape: [usize; D],
    dtype: DType,
    device: &Device,
    source: Source,
    read: impl FnOnce(&Source) -> TensorData + Send + Sync + 'static,
) -> Param<Tensor<D>> {
    let upload = move |device: &Device, require_grad: bool| {
        let tensor = if source.pieces.is_empty() {
            Tensor::zeros(shape, (device, dtype))
        } else {
            let data = TensorData::from_bytes(read(&source).into_bytes(), shape, dtype);
            device.memory_persistent_allocations(data, |data| Tensor::from_data(data, (device, dtype)))
        };
        if require_grad && device.is_autodiff() { tensor.require_grad() } else { tensor }
    };
    Param::uninitialized(ParamId::new(), upload, device.clone(), true, shape.into())
}

/// The `count` I32 words of a quantised weight, as a parameter that is read and uploaded when it is first used.
pub fn words(
    count: usize,
    device: &Device,
    read: impl FnOnce() -> TensorData + Send + Sync + 'static,
) -> Param<Tensor<1, Int>> {
    let upload = move |device: &Device, _| {
        device.memory_persistent_allocations(read(), |data| Tensor::from_data(data, (device, DType::I32)))
    };
    Param::uninitialized(ParamId::new(), upload, device.clone(), false, [count].into())
}

/// The visitor that fills each parameter while the one before is being copied, so that the host holds no more than two.
pub struct Upload<'a> {
    unfilled: &'a HashSet<ParamId>,
    /// Waits for the latest upload, and returns its error. Only a read tells whether its allocation failed.
    pending: Option<Box<dyn FnOnce() -> Option<String>>>,
    /// The bytes that are known to be on the device.
    arrived: u64,
    /// The bytes of the latest upload.
    last: u64,
    failure: Option<String>,
    /// The progress callback: it is given the bytes of each parameter as it is filled, and says whether to go on.
    filled: &'a mut dyn FnMut(u64) -> bool,
    stopped: bool,
}

impl Upload<'_> {
    /// A parameter's tensor and its size, unless the upload has ended.
    fn fill<const D: usize, K: Basic>(&mut self, value: impl FnOnce() -> Tensor<D, K>) -> Option<(Tensor<D, K>, u64)> {
        let tensor = (self.failure.is_none() && !self.stopped).then(value)?;
        let bytes = (tensor.dtype().size() * tensor.shape().num_elements()) as u64;
        self.stopped = !(self.filled)(bytes);
        Some((tensor, bytes))
    }

    fn send<const D: usize, K: Basic + 'static>(&mut self, value: impl FnOnce() -> Tensor<D, K>) {
        let Some((tensor, bytes)) = self.fill(value) else { return };
        self.confirm();
        if self.failure.is_none() {
            self.last = bytes;
            let first = move || tensor.slice([0; D].map(|_| 0..1)).try_into_data();
            self.pending = Some(Box::new(|| first().err().map(|error| one_line(&error))));
        }
    }

    fn confirm(&mut self) {
        if let Some(wait) = self.pending.take() {
            self.failure = wait();
            self.arrived += if self.failure.is_none() { self.last } else { 0 };
        }
    }
}

impl ModuleVisitor for Upload<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.unfilled.contains(&param.id) {
            self.send(|| param.val());
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        if self.unfilled.contains(&param.id) {
            return;
        }
        // A weight's format tag is always on the host.
        if DeviceInfo::of(&param.lazy_device()).is_host {
            drop(self.fill(|| param.val()))
        } else {
            self.send(|| param.val())
        }
    }
}

impl Plan {
    /// Reads the weights of `model`, which was built with this plan, and uploads them. Fails if they do not fit. The
    /// plan's notes are logged through `tracing`.
    pub fn upload(&self, model: &impl Architecture) -> Result<()> {
        self.upload_while(model, |_| true).map(|_| ())
    }

    /// Uploads the weights as [`upload`](Self::upload) does, until `go_on` returns false. `go_on` is given the bytes
    /// filled so far, which end at [`weight_bytes`](Self::weight_bytes). Returns whether it always returned true.
    pub fn upload_while(&self, model: &impl Architecture, mut go_on: impl FnMut(u64) -> bool) -> Result<bool> {
        self.memory.check()?;
        self.notes.iter().for_each(|note| tracing::warn!("{note}"));
        let mut done = 0u64;
        let total = self.weight_bytes();
        let unpinned = || self.expert_caches().find_map(ExpertCache::failure);
        let filled = &mut |bytes: u64| {
            done = total.min(done + bytes);
            unpinned().is_none() && go_on(done)
        };
        let mut upload = Upload {
            unfilled: &self.unfilled,
            pending: None,
            arrived: 0,
            last: 0,
            failure: None,
            filled,
            stopped: false,
        };
        model.visit(&mut upload);
        model.draft_head().iter().for_each(|head| head.upload(&mut upload));
        upload.confirm();
        let Upload { arrived, last, failure, stopped, .. } = upload;
        if let Some(cause) = unpinned() {
            return Err(Error::Pinning(cause.to_string()));
        }
        let Some(cause) = failure else {
            for cache in self.expert_caches().filter(|_| !stopped) {
                let size = ByteSize(cache.plan().bytes());
                let refusal = |cause| format!("the device could not allocate {size} for its cache of experts: {cause}");
                cache.usage().map_err(|error| Error::Memory(refusal(one_line(&error))))?;
            }
            return Ok(!stopped && go_on(total));
        };
        let [last, arrived, all] = [last, arrived, total].map(ByteSize);
        Err(Error::Memory(format!(
            "the device could not allocate {last}, after {arrived} of {all} of weights: {cause}"
        )))
    }
}
