//! Where a weight or some activations lie in their buffer, as a kernel is compiled to read them.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use cubecl::zspace::metadata::Metadata;

use super::hardware::{dialect, is_vulkan};
use super::launch::CHUNK;
use super::unpack::{Reader, SUB_BLOCK_CHUNKS};
use crate::extension::{Operand, Rows};
use crate::packed::Packing;
use crate::store::slots::{PoolLayout, StackForm};

/// Which way vector loads run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::large_enum_variant, reason = "a kernel's settings must be `Copy`")]
pub enum Access {
    /// `[out, in]` with aligned rows: one load is one chunk.
    AlongDepth,
    /// Aligned `[out, in]` rows of this dtype, declared as 32-bit words so that one kernel can take several dtypes.
    InWords(DType),
    /// `[in, out]` with aligned rows: eight loads, each across the rows fetched, are transposed in registers.
    AcrossRows,
    /// Any other strides or alignment, loaded one value at a time.
    Single,
    /// Packed rows, whose strides are in words.
    Packed(Reader),
}

/// Where a stack of matrices lies in its buffer, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub access: Access,
    /// Whether it is BF16 on a device with no such type. Kernels declare it as F16, and use only the bits.
    pub disguised: bool,
    pub rows: usize,
    pub depth: usize,
    pub start: usize,
    pub expert_stride: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
}

impl View {
    /// Chunks in a row; the last may be partly past the depth, where it holds zeros.
    pub fn chunks(&self) -> usize {
        self.depth.div_ceil(CHUNK)
    }

    /// The buffer's vector width for a kernel that fetches `rows` rows at a time.
    pub fn width(&self, rows: usize) -> usize {
        match self.access {
            Access::AlongDepth => CHUNK,
            Access::AcrossRows => rows,
            Access::Single => 1,
            Access::InWords(_) | Access::Packed(_) => 4,
        }
    }

    pub fn reader(&self) -> Option<Reader> {
        if let Access::Packed(reader) = self.access { Some(reader) } else { None }
    }

    pub fn packing(&self) -> Option<Packing> {
        self.reader().map(|reader| reader.packing)
    }

    /// The fewest chunks in a piece.
    pub fn span(&self) -> usize {
        self.packing().map_or(1, |_| SUB_BLOCK_CHUNKS)
    }

    /// The chunks in a piece whose codes fill a 128-bit load, or half of one if they have a single bit: a longer
    /// piece would need too many registers for its inputs.
    pub fn wide_span(&self) -> usize {
        self.packing().map_or(1, |packing| SUB_BLOCK_CHUNKS * (4 / packing.bits[0]).clamp(1, 2))
    }

    /// The dtype that a kernel declares `tensor` as.
    pub fn declared(&self, tensor: &CubeTensor) -> DType {
        match self.access {
            Access::InWords(_) | Access::Packed(_) => DType::F32,
            _ if self.disguised => DType::F16,
            _ => tensor.dtype,
        }
    }

    pub fn is_shuffled(&self) -> bool {
        self.packing().is_some_and(|packing| packing.is_shuffled())
    }

    /// The vectors of 128 bits in a row's tail, if it is packed.
    pub fn tail_vectors(&self) -> usize {
        self.packing().map_or(0, |packing| (packing.row_words - packing.tail()) / 4)
    }
}

/// The view of some packed rows, whose first expert starts at the word `start`.
fn packed(reader: Reader, rows: Rows, start: usize, expert_stride: usize) -> View {
    let Packing { shape: [.., depth], row_words, .. } = reader.packing;
    View {
        access: Access::Packed(reader),
        disguised: false,
        rows: rows.count,
        depth,
        start: start + rows.first * row_words,
        expert_stride,
        row_stride: row_words,
        depth_stride: 1,
    }
}

/// Where a stack lies in the first slot of a cache's pool.
pub struct SlotPlace<'a> {
    pub buffer: &'a CubeTensor,
    pub pool: &'a PoolLayout,
    pub form: StackForm,
    /// The bytes at which its rows start, and any table of groups.
    pub rows: usize,
    pub groups: Option<usize>,
}

/// A tensor as a kernel reads it: in place, whatever its strides.
#[derive(Clone)]
pub struct Stored {
    pub tensor: CubeTensor,
    pub experts: usize,
    pub view: View,
}

impl Stored {
    pub fn weight(operand: Operand<CubeBackend>, relaxed: bool) -> Self {
        match operand {
            Operand::Plain(tensor, rows) => Self::plain(tensor, rows),
            Operand::Blocks(..) => unreachable!("blocks are read in place only on the CPU"),
            Operand::Packed(words, rows, packing @ Packing { shape: [experts, out, depth], row_words, .. }) => {
                let (table, table_stride) = (packing.rows_end(), depth / 2);
                let reader = Reader { packing, dialect: dialect(&words), relaxed, table, table_stride };
                Self { tensor: into_contiguous(words), experts, view: packed(reader, rows, 0, out * row_words) }
            }
        }
    }

    /// Some rows of a stack whose experts are in a cache, as a stack of all its pool's slots.
    pub fn in_slots(place: &SlotPlace, rows: Rows, relaxed: bool) -> Self {
        let SlotPlace { buffer, pool, form: (encoding, shape @ [_, out, depth]), .. } = *place;
        let mut tensor = buffer.clone();
        if let Some(dtype) = encoding.dtype() {
            tensor.dtype = dtype;
            tensor.handle = tensor.handle.offset_start(place.rows as u64);
            *tensor.meta = Metadata::new([pool.slots, out, depth], [pool.stride / dtype.size(), depth, 1]);
            return Self::plain(tensor, rows);
        }
        let packing = Packing::new(encoding, shape).expect("the plan has checked the shape");
        let grid = pool.grids.iter().position(|&grid| Some(grid) == packing.grid());
        let table = grid.map(|index| pool.grid_start(index)).or(place.groups).unwrap_or(0) / 4;
        let reader = Reader { packing, dialect: dialect(buffer), relaxed, table, table_stride: pool.stride / 4 };
        Self { tensor, experts: pool.slots, view: packed(reader, rows, place.rows / 4, pool.stride / 4) }
    }

    fn plain(tensor: CubeTensor, rows: Rows) -> Self {
        let tensor = untile(tensor);
        let [experts, _, depth] = rows.logical(&tensor.shape(), 1);
        let [expert_stride, row_stride, depth_stride] = rows.logical(tensor.meta.strides(), 0);
        let start = rows.first * row_stride;
        let offset = tensor.handle.offset_start.unwrap_or(0) as usize / tensor.dtype.size();
        let aligned = |sizes: [usize; 2]| {
            sizes.iter().chain(&[offset, start, expert_stride]).all(|size| size.is_multiple_of(CHUNK))
        };
        let access = if depth_stride == 1 && aligned([depth, row_stride]) {
            Access::AlongDepth
        } else if row_stride == 1 && aligned([rows.count, depth_stride]) {
            Access::AcrossRows
        } else {
            Access::Single
        };
        let disguised = tensor.dtype == DType::BF16 && is_vulkan(&tensor);
        let view = View { access, disguised, rows: rows.count, depth, start, expert_stride, row_stride, depth_stride };
        Self { tensor, experts, view }
    }

    /// The view, with [`Access::AlongDepth`] replaced by [`Access::InWords`], as the direct schedule reads weights.
    pub fn in_words(&self) -> View {
        let access =
            if self.view.access == Access::AlongDepth { Access::InWords(self.tensor.dtype) } else { self.view.access };
        View { access, ..self.view }
    }

    /// The bytes that one expert's rows take.
    pub fn bytes(&self) -> usize {
        self.view.rows * self.view.packing().map_or(self.view.depth, |it| it.row_words) * self.tensor.dtype.size()
    }

    /// `[rows, depth]` activations, for `fetch_row`. The view leaves out the number of rows, so
    /// that one compiled kernel serves every number of tokens.
    pub fn activations(x: CubeTensor) -> Self {
        let x = if x.meta.strides()[1] == 1 { x } else { into_contiguous(x) };
        Self::plain(x, Rows { first: 0, count: 0, transposed: false })
    }
}
