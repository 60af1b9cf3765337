//! What conversion must write in place of a checkpoint's own tensors and settings.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{DType, Tensor};
use burn_moe_rocm::{Encoding, Weight};
use half::{bf16, f16};
use serde_json::Value;

use super::peft::download;
use super::{Small, sparse_blocks, weights};
use crate::convert::{Named, Read, Row, Values};
use crate::load::{Form, Origin};
use crate::{Architecture, Error, Plan, Result};

/// The keys that a `config.json` may count a layer's experts under.
const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// How a model differs from the checkpoint that it was built from.
#[derive(Debug, Default)]
pub struct Changes {
    weights: Vec<(Origin, Weight)>,
    small: Vec<(Origin, Vec<f32>)>,
    /// The experts of each sparse layer, and how many a token goes to.
    routing: Option<[usize; 2]>,
    /// Whether the weights' own values may have changed.
    compares: bool,
}

impl Changes {
    /// Its adapters and what was pruned; and if it `compares`, every value that differs from the checkpoint's.
    pub fn of(model: &mut impl Architecture, plan: &Plan, compares: bool) -> Result<Self> {
        let mut routing = None;
        for sparse in sparse_blocks(model, plan)? {
            let own = [sparse.block.expert_count(), sparse.block.router().top_k()];
            let [first, _] = *routing.get_or_insert(own);
            if sparse.block.is_masked() {
                return Err(Error::Request("no file can hold a mask of experts; prune them instead".into()));
            } else if own[0] != first {
                let problem = format!("the layer {} has {} and an earlier one {first}", sparse.layer, own[0]);
                return Err(Error::Request(format!("a file needs equally many experts in all layers, but {problem}")));
            }
        }
        let mut changes = Self { routing, compares, ..Self::default() };
        for labelled in weights(model, plan)? {
            let origin = &plan.tensors[labelled.tensor].origin;
            if compares || origin.kept.is_some() || !labelled.weight.loras().is_empty() {
                changes.weights.push((origin.clone(), labelled.weight.clone()));
            }
        }
        let mut labels = plan.labels.small.iter();
        model.visit(&mut Small(|_, values: &dyn Fn() -> Tensor<1>| {
            if let Some(&Some(index)) = labels.next().filter(|_| compares) {
                changes.small.push((plan.tensors[index].origin.clone(), values().into_data().iter().collect()));
            }
        }));
        Ok(changes)
    }

    pub(crate) fn is_pruned(&self) -> bool {
        self.weights.iter().any(|(origin, _)| origin.kept.is_some())
    }

    pub(crate) fn apply(&self, tensors: &mut Named, config: &mut Value) -> Result<()> {
        let mut origins = self.weights.iter().map(|it| &it.0).chain(self.small.iter().map(|it| &it.0));
        if let Some(Origin { names, .. }) = origins.find(|origin| !origin.is_among(tensors)) {
            return Err(Error::Request(format!("the model's checkpoint no longer has its tensor {}", names[0])));
        }
        if let Some([experts, top_k]) = self.routing {
            config["num_experts_per_tok"] = top_k.into();
            EXPERT_COUNTS.iter().for_each(|key| config.get_mut(key).into_iter().for_each(|it| *it = experts.into()));
        }
        for (origin, used) in &self.small {
            let (Form::Small(stored), Some(old)) = (&origin.form, tensors.get_mut(&origin.names[0])) else { continue };
            // The way back may round, so what has not changed stays as it is.
            if stored.convert(old.to_floats(), true) != *used {
                *old = Values::of_floats(old.shape().to_vec(), stored.convert(used.clone(), false));
            }
        }
        let recent = Recent::default();
        for (index, (origin, weight)) in self.weights.iter().enumerate() {
            let (source, recent, compares) = (origin.gather(tensors), recent.clone(), self.compares);
            let (weight, shape) = (weight.clone(), source.shape().to_vec());
            let held = compares.then(|| weight.encoding()).transpose()?;
            let adapters = weight.loras().iter().map(Adapter::of).collect::<Result<Arc<[_]>>>()?;
            let open = move || recent.get(index, || reader(&source, &weight, held, adapters.clone()));
            origin.scatter(Values::opened(shape, open), tensors);
        }
        Ok(())
    }
}

/// The readers that were last opened. Each holds a weight on the host, and a layer's experts may be written one by one.
#[derive(Clone, Default)]
struct Recent(Arc<Mutex<VecDeque<(usize, Read)>>>);

impl Recent {
    fn get(&self, index: usize, open: impl FnOnce() -> Read) -> Read {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, read)) = lock().iter().find(|(known, _)| *known == index) {
            return read.clone();
        }
        // A layer has up to three stacks.
        lock().truncate(2);
        let read = open();
        lock().push_front((index, read.clone()));
        read
    }
}

/// An adapter on the host.
struct Adapter {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
    scale: f32,
    rows: std::ops::Range<usize>,
}

impl Adapter {
    fn of(lora: &burn_moe_rocm::Lora) -> Result<Self> {
        let (rank, scale, rows) = (lora.a().dims()[1], lora.scale(), lora.rows());
        Ok(Self { a: download(lora.a())?, b: download(lora.b())?, rank, scale, rows })
    }

    fn add_to(&self, values: &mut [f32], expert: usize, row: usize) {
        let factors = &self.b[(expert * self.rows.len() + row - self.rows.start) * self.rank..][..self.rank];
        for (a, factor) in self.a[expert * self.rank * values.len()..].chunks(values.len()).zip(factors) {
            values.iter_mut().zip(a).for_each(|(value, a)| *value += self.scale * factor * a);
        }
    }
}

/// Reads `source`, but for rows that an adapter changes or that differ in a weight which is `held` in some encoding. The
/// others keep their stored bytes, and so are not quantised twice.
fn reader(source: &Values, weight: &Weight, held: Option<Encoding>, adapters: Arc<[Adapter]>) -> Read {
    let (source, out) = (source.open(), weight.dims()[1]);
    let current = held.map(|_| weight.rows().expect("the encoding has been checked"));
    let round: fn(f32) -> f32 = match held.and_then(Encoding::dtype) {
        Some(DType::BF16) => |value| bf16::from_f32(value).into(),
        Some(DType::F16) => |value| f16::from_f32(value).into(),
        _ => |value| value,
    };
    Arc::new(move |row, wanted| {
        let differs = |values: &Vec<f32>| !values.iter().copied().eq(source.floats(row).into_iter().map(round));
        let mut changed = current.as_ref().map(|current| current(row)).filter(differs);
        for adapter in adapters.iter().filter(|adapter| adapter.rows.contains(&(row % out))) {
            adapter.add_to(changed.get_or_insert_with(|| source.floats(row)), row / out, row % out);
        }
        match (changed, wanted) {
            (Some(values), _) => Row::Floats(values),
            (None, Some(wanted)) => source.row(row, wanted),
            (None, None) => Row::Floats(source.floats(row)),
        }
    })
}
