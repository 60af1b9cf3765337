//! From stored matrices to the values of one weight.

use burn::tensor::{AllocationProperty, Bytes, DType, TensorData};
use burn_moe_rocm::{Encoding, Integers, Packed};
use half::{bf16, f16};
use rayon::prelude::*;

use super::Origin;
use super::integers::IntegerMatrix;
use super::matrix::{Data, Matrix};
use crate::convert::Row;

pub type RowMap = Box<dyn Fn(usize) -> usize + Send + Sync>;

/// The checked bytes of one weight.
pub struct Source {
    /// The stored matrices: several with equal shapes if experts are stored apart, and none if the weight is zeros.
    pub pieces: Vec<Matrix>,
    /// The name and shape of each piece.
    pub stored: Vec<(String, Vec<usize>)>,
    /// What the model asked for.
    pub origin: Origin,
    /// The weight's shape, `[experts, out, in]`.
    pub shape: [usize; 3],
    /// Maps each of the weight's rows to its stored row. `None` if they are the same.
    pub rows: Option<RowMap>,
    /// Whether each expert is stored as `[in, out]`. `rows` then maps those rows.
    pub transposed: bool,
}

impl Source {
    /// The encoding that can hold the weight as it is stored, without dequantising, if there is one.
    pub fn encoding(&self) -> Option<Encoding> {
        let first = self.pieces.first()?.encoding()?;
        let encoding = match first {
            Encoding::Integers(format) => {
                Encoding::Integers(format.shuffled(self.integers().any(|piece| piece.shuffle.is_some())))
            }
            other => other,
        };
        let uniform = self.pieces.iter().all(|piece| piece.encoding() == Some(first));
        let fits = encoding.bytes(self.shape).is_ok() && (!self.transposed || encoding.dtype().is_some());
        (uniform && fits).then_some(encoding)
    }

    /// The names of the pieces' encodings, joined by `+`.
    pub fn name(&self) -> String {
        let mut names: Vec<_> = self.pieces.iter().map(Matrix::name).collect();
        names.sort();
        names.dedup();
        names.join("+")
    }

    /// The mapped file's own bytes, with no copy, if they are one whole tensor: aligned floats, or GGML blocks.
    pub fn in_place(&self) -> Option<Bytes> {
        let bytes = match self.pieces.as_slice() {
            [Matrix { data: Data::Plain(it), .. }] if it.bytes.as_ptr().addr().is_multiple_of(it.dtype.size()) => {
                &it.bytes
            }
            [Matrix { data: Data::Blocks(_, bytes), .. }] => bytes,
            _ => return None,
        };
        (self.rows.is_none() && !self.transposed).then(|| Bytes::from_shared(bytes.clone(), AllocationProperty::Other))
    }

    /// Reads the weight as a flat tensor in `encoding`: F32, F16 or BF16, dequantising if need be, or else the weight's
    /// own quantised encoding, as packed I32 words.
    pub fn read(&self, encoding: Encoding) -> TensorData {
        let count = self.shape.iter().product::<usize>();
        let as_stored = self.encoding() == Some(encoding) && !self.transposed;
        match (encoding.dtype(), self.in_place()) {
            (None, _) => self.pack(encoding).expect("`encoding` has checked the shape").into_data(),
            (Some(dtype), Some(bytes)) if as_stored => TensorData::from_bytes(bytes, [count], dtype),
            (Some(DType::F16), _) => TensorData::new(self.plain(as_stored, f16::from_f32), [count]),
            (Some(DType::BF16), _) => TensorData::new(self.plain(as_stored, bf16::from_f32), [count]),
            _ => TensorData::new(self.plain(as_stored, |value| value), [count]),
        }
    }

    /// Reads one row: as it is stored if that is the `wanted` encoding, and otherwise dequantised to F32.
    pub fn row(&self, row: usize, wanted: Option<Encoding>) -> Row {
        let (piece, row) = self.locate(row);
        if wanted.is_some()
            && wanted == piece.encoding()
            && matches!(piece.data, Data::Plain(_) | Data::Blocks(..) | Data::Mx { .. })
        {
            return Row::Encoded(piece.bytes(row).into_owned());
        }
        let mut values = vec![0.0; piece.depth];
        piece.expand_row(row, &mut values);
        Row::Floats(values)
    }

    /// The piece that holds a row, and its number there.
    fn locate(&self, row: usize) -> (&Matrix, usize) {
        let row = self.rows.as_ref().map_or(row, |map| map(row));
        let rows = self.pieces[0].rows;
        (&self.pieces[row / rows], row % rows)
    }

    fn integers(&self) -> impl Iterator<Item = &IntegerMatrix> {
        self.pieces.iter().filter_map(|piece| if let Data::Integers(it) = &piece.data { Some(it) } else { None })
    }

    fn pack(&self, encoding: Encoding) -> burn_moe_rocm::Result<Packed> {
        match encoding {
            Encoding::Integers(format) => self.pack_integers(format),
            Encoding::Fp8 { group } => Packed::from_fp8(group, self.shape, |row, codes, scales| {
                let (piece, row) = self.locate(row);
                piece.fill_fp8(row, codes, scales);
            }),
            Encoding::Nvfp4 => self.pack_blocks(encoding)?.with_factors(|row| {
                let (piece, row) = self.locate(row);
                piece.factor(row)
            }),
            _ => self.pack_blocks(encoding),
        }
    }

    fn pack_blocks(&self, encoding: Encoding) -> burn_moe_rocm::Result<Packed> {
        Packed::from_blocks(encoding, self.shape, |row| {
            let (piece, row) = self.locate(row);
            piece.bytes(row)
        })
    }

    fn pack_integers(&self, format: Integers) -> burn_moe_rocm::Result<Packed> {
        let [experts, out, depth] = self.shape;
        let mut groups = Vec::new();
        let locate = |row| match self.locate(row) {
            (Matrix { data: Data::Integers(piece), .. }, row) => (piece, row),
            _ => unreachable!("all pieces have one encoding"),
        };
        if format == format.shuffled(true) {
            for (piece, _) in (0..experts).map(|expert| locate(expert * out)) {
                groups.extend((0..depth).map(|column| piece.group_of(column)));
            }
        }
        Packed::from_integers(format, self.shape, &groups, |row, target| {
            let (piece, row) = locate(row);
            piece.fill(row, target);
        })
    }

    /// The weight as floats of type `E`. Copies the rows if they are `as_stored`, and otherwise dequantises them to
    /// F32 and rounds them.
    fn plain<E: bytemuck::Pod + Send + Sync>(&self, as_stored: bool, round: fn(f32) -> E) -> Vec<E> {
        let [experts, out, depth] = self.shape;
        let length = self.pieces[0].depth;
        let mut values = vec![E::zeroed(); experts * out * depth];
        let rows = values.par_chunks_mut(length).enumerate().with_min_len(16);
        rows.for_each_init(Vec::new, |wide, (row, target)| {
            let (piece, row) = self.locate(row);
            if as_stored {
                return bytemuck::cast_slice_mut(target).copy_from_slice(&piece.bytes(row));
            }
            wide.resize(length, 0.0);
            piece.expand_row(row, wide);
            target.iter_mut().zip(wide).for_each(|(target, value)| *target = round(*value));
        });
        if self.transposed {
            let stored = |at: usize| at / (out * depth) * out * depth + at % depth * out + at / depth % out;
            values = (0..values.len()).into_par_iter().map(|at| values[stored(at)]).collect();
        }
        values
    }
}
