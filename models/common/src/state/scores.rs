//! What a layer's experts have added to the residual stream.

use burn::tensor::{DType, Tensor};
use burn_moe_rocm::{Experts, Ops, Routes};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The use of one layer's routed experts over some tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExpertScores {
    /// The layer's index among all of the model's layers.
    pub layer: usize,
    /// The number of equal groups that its router divides them into.
    pub groups: usize,
    /// For each expert, the tokens that went to it.
    pub counts: Vec<u64>,
    /// For each expert, the sum over those tokens of the norm of its output times its route weight.
    pub norms: Vec<f64>,
}

impl ExpertScores {
    pub(crate) fn new(layer: usize, groups: usize, experts: usize) -> Self {
        Self { layer, groups, counts: vec![0; experts], norms: vec![0.0; experts] }
    }

    /// Runs the experts again, a rank at a time, and reads the norms back.
    pub(crate) fn add(&mut self, ops: Ops, x: &Tensor<2>, experts: &Experts, routes: &Routes) -> Result<()> {
        let device = if experts.run_on(&x.device()) { x.device() } else { experts.device() };
        let failed = |error| Error::Device(format!("cannot read the experts' outputs: {error}"));
        for (ids, weights) in routes.ids().split(1, 1).into_iter().zip(routes.weights().split(1, 1)) {
            let own = Routes::new(ids.clone().to_device(&device), weights.to_device(&device));
            let outputs = ops.experts(x.clone().to_device(&device), experts, &own)?;
            let squares = outputs.cast(DType::F32).square().sum_dim(1).try_into_data().map_err(failed)?;
            for (id, square) in ids.try_into_data().map_err(failed)?.iter::<i64>().zip(squares.iter::<f64>()) {
                self.counts[id as usize] += 1;
                self.norms[id as usize] += square.sqrt();
            }
        }
        Ok(())
    }
}
