//! Reading llama.cpp's importance matrices, which say how much each column of a matrix is used.

use std::path::Path;

use burn_moe_checkpoint::{Checkpoint, Element};
use burn_moe_common::convert::layer_of;

use super::recipe::Planned;
use crate::{Error, Result};

/// The file's `general.type`.
pub const KIND: &str = "imatrix";
/// What follows a weight's name for its `[experts, in]` sums of squared inputs.
pub const SUMS: &str = ".in_sum2";
/// What follows it for the `[experts, 1]` numbers of those inputs.
pub const COUNTS: &str = ".counts";

/// The least importance, as a share of the mean. A column that one text left idle may still be used by another.
const FLOOR: f32 = 1e-3;

/// An importance matrix. The file is mapped.
pub struct Importance(Checkpoint);

impl Importance {
    /// Opens the file, and checks it against the `tensors` that are to be quantised with it.
    pub fn open(path: &Path, tensors: &[Planned], notes: &mut Vec<String>) -> Result<Self> {
        let matrix = Self(Checkpoint::open(path)?);
        if matrix.0.config()["general.type"] != KIND {
            return Err(matrix.invalid("it is not an importance matrix; `burn-moe eval imatrix` writes one"));
        }
        let (mut found, mut missing) = (0, Vec::new());
        for tensor in tensors.iter().filter(|it| layer_of(&it.name).is_some() && it.encoding.dtype().is_none()) {
            match matrix.of(tensor)? {
                Some(_) => found += 1,
                None => missing.push(&tensor.name),
            }
        }
        match (found, &missing[..]) {
            (0, []) => notes.push("the importance matrix is not used, since nothing is quantised".into()),
            (0, _) => return Err(matrix.invalid("it has none of this model's tensors")),
            (_, [first, ..]) => {
                notes.push(format!("the importance matrix lacks {} tensors, such as {first}", missing.len()));
            }
            _ => {}
        }
        Ok(matrix)
    }

    /// For each matrix of a tensor, its columns' importances over their mean. `None` if the file lacks the tensor.
    pub fn of(&self, Planned { name, values, .. }: &Planned) -> Result<Option<Vec<Vec<f32>>>> {
        // Gate and up have the same inputs, and some files hold them as one tensor.
        let fused = name.replace("_up_exps", "_gate_exps").replace("_gate_exps", "_gate_up_exps");
        let Some(sums) = [name, &fused].into_iter().find_map(|name| self.0.tensor(&format!("{name}{SUMS}"))) else {
            return Ok(None);
        };
        let matrices = if values.shape().len() > 2 { values.shape()[0] } else { 1 };
        let floats: Vec<f32> = sums.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        self.0.files().check()?;
        if sums.element != Element::F32 || floats.len() != matrices * values.depth() {
            let (shape, needed) = (&sums.shape, [matrices, values.depth()]);
            return Err(
                self.invalid(&format!("it has {} {shape:?} for {name}, which needs F32 {needed:?}", sums.element))
            );
        } else if !floats.iter().all(|sum| (0.0..f32::INFINITY).contains(sum)) {
            return Err(self.invalid(&format!("it has a negative, infinite or NaN value for {name}")));
        }
        // The counts cancel in this quotient. An expert that saw no token has sums of zero.
        let relative = |sums: &[f32]| {
            let mean = sums.iter().map(|&sum| f64::from(sum)).sum::<f64>() / sums.len() as f64;
            sums.iter().map(|&sum| if mean > 0.0 { FLOOR.max((f64::from(sum) / mean) as f32) } else { 1.0 }).collect()
        };
        Ok(Some(floats.chunks(values.depth()).map(relative).collect()))
    }

    fn invalid(&self, problem: &str) -> Error {
        Error::Convert(format!("cannot use {}: {problem}", self.0.path().display()))
    }
}
