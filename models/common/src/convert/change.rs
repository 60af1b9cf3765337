//! How a tensor's values in a GGUF file differ from those in a Hugging Face checkpoint, in a form that can be applied
//! in either direction.

use super::{Format, Values};

type Function = fn(f32) -> f32;

/// A permutation of heads along one axis: the hub lists them group by group, and a GGUF file takes one
/// from each group in turn.
#[derive(Clone, Copy, Debug)]
struct Dealt {
    along_columns: bool,
    /// The first row or column that is permuted. All later ones are too.
    first: usize,
    /// The groups, the heads in each, and the width of a head.
    sizes: [usize; 3],
}

/// What a GGUF file does to a tensor's values: an elementwise function, a permutation of heads, both or neither.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// The elementwise function from the hub's value to the file's, and its inverse.
    functions: Option<[Function; 2]>,
    dealt: Option<Dealt>,
}

impl Change {
    /// No change: both formats hold the same values in the same order.
    pub const NONE: Self = Self { functions: None, dealt: None };

    /// Permutes heads along the rows: those from `first` on are `[groups, heads, width]` on the hub, and
    /// `[heads, groups, width]` in the GGUF file.
    pub fn dealt_rows(first: usize, sizes: [usize; 3]) -> Self {
        Self { dealt: Some(Dealt { along_columns: false, first, sizes }), ..Self::NONE }
    }

    /// Permutes heads along the columns, or along a vector: they are `[groups, heads, width]` on the hub, and
    /// `[heads, groups, width]` in the GGUF file.
    pub fn dealt_columns(sizes: [usize; 3]) -> Self {
        Self { dealt: Some(Dealt { along_columns: true, first: 0, sizes }), ..Self::NONE }
    }

    /// Adds an elementwise function: the GGUF file holds `to_file` of each value, which `to_hub` undoes.
    #[must_use]
    pub fn mapped(self, to_file: fn(f32) -> f32, to_hub: fn(f32) -> f32) -> Self {
        Self { functions: Some([to_file, to_hub]), ..self }
    }

    /// Only the permutation of columns, if there is one.
    pub(crate) fn of_columns(self) -> Self {
        Self { dealt: self.dealt.filter(|dealt| dealt.along_columns), ..Self::NONE }
    }

    /// Only the permutation of rows, if there is one.
    pub(crate) fn of_rows(self) -> Self {
        Self { dealt: self.dealt.filter(|dealt| !dealt.along_columns), ..Self::NONE }
    }

    /// Converts `values`, read from the other format, to what `format` holds.
    pub(crate) fn apply(self, mut values: Values, format: Format) -> Values {
        if let Some([to_file, to_hub]) = self.functions {
            let function = if format == Format::Gguf { to_file } else { to_hub };
            values = values.edited(move |row| row.into_iter().map(function).collect());
        }
        let Some(Dealt { along_columns, first, sizes: [groups, heads, width] }) = self.dealt else { return values };
        let (outer, inner) = if format == Format::Gguf { (heads, groups) } else { (groups, heads) };
        let origin = move |at: usize| {
            let Some(at) = at.checked_sub(first) else { return at };
            let head = at / width;
            first + (head % inner * outer + head / inner) * width + at % width
        };
        if along_columns {
            values.edited(move |row| (0..row.len()).map(|column| row[origin(column)]).collect())
        } else {
            let shape = values.shape().to_vec();
            Values::gather(vec![values], shape, move |row| (0, origin(row)))
        }
    }
}
