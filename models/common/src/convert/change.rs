//! How a GGUF file's values differ from the hub's, in a form that can be done and undone.

use super::{Format, Values};

type Function = fn(f32) -> f32;

/// A run of heads along one axis, which the hub lists group by group, and a file by taking one from each group in turn.
#[derive(Clone, Copy, Debug)]
struct Dealt {
    along_columns: bool,
    /// Where the run starts. It reaches the end of the axis.
    first: usize,
    /// The groups, the heads in each, and the width of a head.
    sizes: [usize; 3],
}

/// What a GGUF file does to a tensor's values.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// From the hub's value to the file's, and back.
    functions: Option<[Function; 2]>,
    dealt: Option<Dealt>,
}

impl Change {
    /// Nothing.
    pub const NONE: Self = Self { functions: None, dealt: None };

    /// The rows from `first` on are `[groups, heads, width]` on the hub, and `[heads, groups, width]` in the file.
    pub fn dealt_rows(first: usize, sizes: [usize; 3]) -> Self {
        Self { dealt: Some(Dealt { along_columns: false, first, sizes }), ..Self::NONE }
    }

    /// The same for all columns, or for the elements of a vector.
    pub fn dealt_columns(sizes: [usize; 3]) -> Self {
        Self { dealt: Some(Dealt { along_columns: true, first: 0, sizes }), ..Self::NONE }
    }

    /// The file also holds `to_file` of each value, which `to_hub` undoes.
    #[must_use]
    pub fn mapped(self, to_file: fn(f32) -> f32, to_hub: fn(f32) -> f32) -> Self {
        Self { functions: Some([to_file, to_hub]), ..self }
    }

    /// A tensor from the other format, as `format` holds it.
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
