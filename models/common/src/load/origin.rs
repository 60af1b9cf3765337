//! How a model's tensor comes from those that it asked a checkpoint for, so that it can be written back.

use burn::module::ParamId;

use crate::convert::{Change, Named, Values};

/// How a small tensor's values differ from what the checkpoint holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Stored {
    /// In nothing.
    AsUsed,
    /// The first function gives each value from the stored one, and the second undoes it.
    Mapped(fn(f32) -> f32, fn(f32) -> f32),
    /// They are the transpose of a matrix that is stored with this many rows.
    Transposed(usize),
}

impl Stored {
    /// Turns stored values into those that are used if `loads`, and otherwise back.
    pub(crate) fn convert(self, values: Vec<f32>, loads: bool) -> Vec<f32> {
        match self {
            Self::AsUsed => values,
            Self::Mapped(load, save) => values.into_iter().map(if loads { load } else { save }).collect(),
            Self::Transposed(rows) => {
                let (rows, columns) = if loads { (rows, values.len() / rows) } else { (values.len() / rows, rows) };
                (0..values.len()).map(|to| values[to % rows * columns + to / rows]).collect()
            }
        }
    }
}

#[derive(Clone, Debug)]
pub enum Form {
    /// The same rows in the same order, from one tensor or from several of equal shape.
    Rows,
    /// Rows from `first` on in each `period` of one tensor, which may hold each expert as `[in, out]`.
    Within {
        first: usize,
        period: usize,
        transposed: bool,
    },
    Small(Stored),
}

#[derive(Clone, Debug)]
pub struct Origin {
    /// By their names on the hub.
    pub names: Vec<String>,
    /// The shape of each of them.
    pub stored: Vec<usize>,
    pub form: Form,
    /// `[experts, out, in]`, as it was loaded.
    pub shape: [usize; 3],
    /// What a GGUF file has done to the hub's values, which the model has as they are.
    pub change: Change,
    /// The parameter that was built, unless it is a draft head's.
    pub param: Option<ParamId>,
    /// The experts that pruning has left, or the rows if it is a router's.
    pub kept: Option<Vec<usize>>,
}

impl Origin {
    /// Notes that only some of what was left is kept.
    pub fn keep(&mut self, kept: &[usize]) {
        self.kept = Some(kept.iter().map(|&index| self.kept.as_ref().map_or(index, |before| before[index])).collect());
    }

    pub fn is_among(&self, tensors: &Named) -> bool {
        self.names.iter().all(|name| tensors.get(name).is_some_and(|values| values.shape() == self.stored))
    }

    /// The checkpoint's values for it after any pruning, as `[experts, out, in]`.
    pub fn gather(&self, tensors: &Named) -> Values {
        let [experts, out, depth] = self.shape;
        let whole = Values::stack(self.names.iter().map(|name| tensors[name].clone()).collect());
        let values = match self.form {
            Form::Within { first, period, transposed } => {
                let [count, depth] = if transposed { [depth, out] } else { [out, depth] };
                let part = whole.reshaped(&[experts, period, depth]).part(first..first + count);
                if transposed { part.transposed() } else { part }
            }
            _ => whole.reshaped(&self.shape),
        };
        let Some(kept) = self.kept.clone() else { return values };
        let (shape, size) =
            if experts > 1 { (vec![kept.len(), out, depth], out) } else { (vec![1, kept.len(), depth], 1) };
        Values::gather(vec![values], shape, move |row| (0, kept[row / size] * size + row % size))
    }

    /// Puts `[experts, out, in]` values in the place of the tensors that it came from.
    pub fn scatter(&self, values: Values, tensors: &mut Named) {
        let old: Vec<Values> = self.names.iter().filter_map(|name| tensors.remove(name)).collect();
        let (mut shape, rows) = (old[0].shape().to_vec(), old[0].rows());
        match self.form {
            Form::Within { first, period, transposed } => {
                let part = if transposed { values.transposed() } else { values };
                let own = first..first + part.shape()[1];
                let locate = move |row: usize| match row % period {
                    at if own.contains(&at) => (1, row / period * own.len() + at - first),
                    _ => (0, row),
                };
                tensors.insert(self.names[0].clone(), Values::gather(vec![old[0].clone(), part], shape, locate));
            }
            _ if old.len() == 1 => {
                shape[0] = self.kept.as_ref().map_or(shape[0], Vec::len);
                tensors.insert(self.names[0].clone(), values.reshaped(&shape));
            }
            _ => {
                let count = values.rows() / rows;
                let pieces = values.reshaped(&[count, rows, shape[1]]);
                tensors.extend((0..count).map(|index| (self.names[index].clone(), pieces.matrix(index))));
            }
        }
    }
}
