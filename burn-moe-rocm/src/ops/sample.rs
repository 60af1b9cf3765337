use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor};

use crate::error::require;
use crate::extension::MoeOps;
use crate::sampling::table;
use crate::{Draw, Op, Ops, Result};

/// A [`Draw`] for each row of a batch, on the device, for a number of steps. The token that a row draws at one step
/// is part of its history at the next, so steps can be queued without waiting for any token.
#[derive(Debug)]
pub struct Draws {
    /// As [`table`] describes. `None` if every row takes its argmax.
    table: Option<Tensor<1, Int>>,
    rows: usize,
    step: usize,
    steps: usize,
}

impl Draws {
    /// Uploads the settings, and as much of each history as they read, for up to `steps` calls of [`Ops::sample`].
    pub fn new(draws: &[Draw], steps: usize, device: &Device) -> Self {
        let upload = || Tensor::from_data(table::encode(draws, steps).as_slice(), (device, DType::I32));
        Self { table: (!draws.iter().all(Draw::is_argmax)).then(upload), rows: draws.len(), step: 0, steps }
    }
}

impl Ops {
    /// Draws a token from each row of `[rows, vocabulary]` logits, as I32, and moves `draws` on by one position. A row
    /// that holds NaN, or whose largest logit is not finite, gives −1.
    ///
    /// The composable path reads the logits back to the host.
    pub fn sample(&self, logits: Tensor<2>, draws: &mut Draws) -> Result<Tensor<1, Int>> {
        let [rows, width] = logits.dims();
        let op = Op::Sample(width);
        require!(op, (1..=i32::MAX as usize).contains(&width), "rows have {width} values");
        require!(op, rows == draws.rows, "there are {rows} rows of logits, but {} draws", draws.rows);
        require!(op, draws.step < draws.steps, "the draws were made for {} steps", draws.steps);
        let device = logits.device();
        let step = draws.step;
        let Some(table) = draws.table.clone() else {
            draws.step += 1;
            return self.argmax(logits);
        };
        let (ids, table) = if self.runs_native(op, None, logits.dtype(), &[device.clone(), table.device()])? {
            draws.table = None;
            let (ids, table) = Dispatch::sample(logits.into_dispatch(), table.into_dispatch(), step);
            (Tensor::from_dispatch(ids), Tensor::from_dispatch(table))
        } else {
            let logits: Vec<f32> = logits.into_data().iter().collect();
            let mut table: Vec<i32> = table.into_data().iter().collect();
            let ids = table::sample(&logits, width, &mut table, step);
            [ids, table].map(|values| Tensor::from_data(values.as_slice(), (&device, DType::I32))).into()
        };
        draws.table = Some(table);
        draws.step += 1;
        Ok(ids)
    }
}
