//! Summing the squares of each weight matrix's inputs, from which an importance matrix is made.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Int, Tensor, TensorData};
use burn_moe_rocm::{Experts, Ops};

use crate::layers::Input;
use crate::{Error, Result};

/// The inputs of one matrix or stack.
#[derive(Clone, Debug)]
pub struct Squares {
    /// For each expert, the sum of the squares that went into each column.
    pub sums: Vec<Vec<f64>>,
    /// For each expert, how many inputs that was.
    pub counts: Vec<u64>,
}

/// The [`Squares`] of all of a model's layers, by the hub's names for their weights. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<BTreeMap<String, Squares>>>);

impl Recorder {
    /// What has been recorded. The recorder starts again from nothing.
    pub fn take(&self) -> BTreeMap<String, Squares> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Where a layer reports a weight's inputs, from [`Loader::tap`](crate::Loader::tap). It does nothing unless an
/// importance matrix is being made.
#[derive(Clone, Debug, Default)]
pub struct Tap(Option<Arc<(Recorder, String)>>);

impl Tap {
    pub(crate) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// A tap for `name`, if that is a layer's weight. What comes before `layers.N` differs between checkpoints.
    pub(crate) fn new(recorder: Option<&Recorder>, name: &str) -> Self {
        let named = recorder.zip(name.split_once("layers."));
        Self(named.map(|(recorder, (_, rest))| Arc::new((recorder.clone(), format!("model.layers.{rest}")))))
    }

    /// Reports `[tokens, in]` inputs of a matrix.
    pub fn dense(&self, x: &Tensor<2>) -> Result<()> {
        if self.0.is_some() {
            self.add(&read(x.clone())?, 1, (0..x.dims()[0]).map(|row| (row, 0)));
        }
        Ok(())
    }

    /// Reports `[tokens, in]` inputs of a stack of `experts`, each of which goes to its `[tokens, top_k]` ids.
    pub fn routed(&self, x: &Tensor<2>, ids: &Tensor<2, Int>, experts: usize) -> Result<()> {
        if self.0.is_some() {
            let (top_k, ids) = (ids.dims()[1], ids.clone().try_into_data().map_err(unreadable)?);
            let routes = ids.iter::<i64>().enumerate().map(|(route, id)| (route / top_k, id as usize));
            self.add(&read(x.clone())?, experts, routes);
        }
        Ok(())
    }

    /// `routes` are pairs of a row of `x` and an expert.
    fn add(&self, (x, depth): &(Vec<f32>, usize), experts: usize, routes: impl Iterator<Item = (usize, usize)>) {
        let Some((Recorder(all), name)) = self.0.as_deref() else { return };
        let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
        let empty = || Squares { sums: vec![vec![0.0; *depth]; experts], counts: vec![0; experts] };
        let Squares { sums, counts } = all.entry(name.clone()).or_insert_with(empty);
        for (row, expert) in routes.filter(|&(_, expert)| expert < experts) {
            counts[expert] += 1;
            sums[expert].iter_mut().zip(&x[row * depth..]).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
        }
    }
}

/// The taps of a SwiGLU block or of a layer's experts.
#[derive(Clone, Debug, Default)]
pub(crate) struct BlockTaps {
    /// One for each name that gate and up may be stored under.
    pub inputs: Vec<Tap>,
    pub down: Tap,
}

impl BlockTaps {
    pub fn is_on(&self) -> bool {
        self.down.is_on()
    }

    /// Reports the inputs of `experts`. Without `ids`, they are one block that every token goes to.
    pub fn report(&self, ops: Ops, x: &Input, experts: &Experts, ids: Option<Tensor<2, Int>>) -> Result<()> {
        if !self.is_on() {
            return Ok(());
        }
        let x = x.tensor()?;
        // The experts may be on the CPU.
        let device = experts.device();
        let ids = match ids {
            Some(ids) => ids.try_into_data().map_err(unreadable)?,
            None => TensorData::new(vec![0i32; x.dims()[0]], [x.dims()[0], 1]),
        };
        let ids = Tensor::from_data(ids, &device);
        let x = Tensor::from_data(x.clone().try_into_data().map_err(unreadable)?, (&device, x.dtype()));
        self.inputs.iter().try_for_each(|tap| tap.routed(&x, &ids, experts.count()))?;
        let inner = ops.expert_activations(x, experts, ids.clone())?;
        self.down.routed(&inner.flatten(0, 1), &ids.reshape([-1, 1]), experts.count())
    }
}

/// A matrix's values, and the length of its rows.
fn read(x: Tensor<2>) -> Result<(Vec<f32>, usize)> {
    let depth = x.dims()[1];
    Ok((x.try_into_data().map_err(unreadable)?.iter().collect(), depth))
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::Request(format!("cannot read a layer's inputs from the device: {error}"))
}
