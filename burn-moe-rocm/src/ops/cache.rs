use std::fmt;

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Device, Tensor, TensorData, bf16, f16};

use crate::cache_layout::{CacheLayout, PassShape};
use crate::error::require;
use crate::extension::{MoeOps, Region};
use crate::{DeviceInfo, Op, Ops, Result, q8_0};

/// How a cache holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum CacheType {
    /// As floats. Keys and values may have another dtype than the activations.
    Float(DType),
    /// As a signed byte each, and an F16 scale for every 32 of a head. Only keys and values can be held so.
    Q8_0,
}

impl CacheType {
    /// The dtype of the cache's tensor.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float(dtype) => dtype,
            Self::Q8_0 => DType::F32,
        }
    }

    /// The size of a row of `width` values.
    pub fn row_bytes(self, width: usize) -> usize {
        self.row_length(width) * self.dtype().size()
    }

    /// Elements of the cache's tensor in a row of `width` values.
    fn row_length(self, width: usize) -> usize {
        if self == Self::Q8_0 { q8_0::row_words(width) } else { width }
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Q8_0 { "q8_0" } else { self.dtype().name() })
    }
}

/// What a layer keeps for each of several sequences, as `[slots, heads, rows, width]`. With a
/// [`PageTable`](crate::PageTable), the first axis of a KV cache counts pages instead. It is allocated ahead and
/// written in place, so a captured graph can hold it. Each op says what shape it takes.
///
/// Cloning it copies it.
#[derive(Debug)]
pub struct Cache {
    /// Flat, so that no backend pads it.
    pub(crate) values: Tensor<1>,
    pub(crate) dims: [usize; 4],
    pub(crate) held_as: CacheType,
}

impl Cache {
    /// Zeros of `dtype`.
    pub fn new(dims: [usize; 4], dtype: DType, device: &Device) -> Self {
        Self::of_type(dims, CacheType::Float(dtype), device)
    }

    /// Zeros, held as `held_as`. On the CPU, they take no memory until they are written.
    pub fn of_type(dims @ [slots, heads, rows, width]: [usize; 4], held_as: CacheType, device: &Device) -> Self {
        let length = slots * heads * rows * held_as.row_length(width);
        let dtype = held_as.dtype();
        // The system maps a zeroed allocation page by page. Burn's own zeros are copied to align them, which touches all.
        let untouched = match dtype {
            _ if !DeviceInfo::of(device).is_host => None,
            DType::F32 => Some(TensorData::new(bytemuck::zeroed_vec::<f32>(length), [length])),
            DType::F16 => Some(TensorData::new(bytemuck::zeroed_vec::<f16>(length), [length])),
            DType::BF16 => Some(TensorData::new(bytemuck::zeroed_vec::<bf16>(length), [length])),
            _ => None,
        };
        let values = match untouched {
            Some(zeros) => Tensor::from_data(zeros, (device, dtype)),
            None => Tensor::zeros([length], (device, dtype)),
        };
        Self { values, dims, held_as }
    }

    /// `[slots, heads, rows, width]`.
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    /// A cache of one slot, holding the first `rows` rows of each head of `slot`.
    pub fn snapshot(&self, slot: usize, rows: usize) -> Result<Self> {
        let [_, heads, _, width] = self.dims;
        self.check(slot, rows)?;
        let mut snapshot = Self::of_type([1, heads, rows, width], self.held_as, &self.values.device());
        let region = self.region(rows, self.heads_of(slot), snapshot.heads_of(0));
        snapshot.copy(Some(self), region)?;
        Ok(snapshot)
    }

    /// Whether [`restore`](Self::restore) would succeed, and if not, why.
    pub fn can_restore(&self, slot: usize, snapshot: &Self) -> Result<()> {
        let form = |it: &Self, slots| (slots, it.dims[1], it.dims[3], it.held_as.to_string(), it.values.device());
        let (found, expected) = (form(snapshot, snapshot.dims[0]), form(self, 1));
        require!(
            Op::Copy,
            found == expected,
            "the snapshot's slots, heads, width, dtype and device are {found:?}, not {expected:?}"
        );
        self.check(slot, snapshot.dims[2])
    }

    /// Writes a [`snapshot`](Self::snapshot) over the first rows of `slot`, in place.
    pub fn restore(&mut self, slot: usize, snapshot: &Self) -> Result<()> {
        self.can_restore(slot, snapshot)?;
        self.copy(Some(snapshot), self.region(snapshot.dims[2], snapshot.heads_of(0), self.heads_of(slot)))
    }

    /// Copies the first `rows` rows of each head from one slot or page to another, in place.
    pub fn copy_within(&mut self, from: usize, to: usize, rows: usize) -> Result<()> {
        self.check(from.max(to), rows)?;
        if from == to {
            return Ok(());
        }
        self.copy(None, self.region(rows, self.heads_of(from), self.heads_of(to)))
    }

    /// How a pass of attention finds its rows, unless its pages are not this cache's.
    pub(crate) fn layout(&self, op: Op, pass: PassShape) -> Result<CacheLayout> {
        let [slots, heads, page_rows, width] = self.dims;
        let quantised = self.held_as == CacheType::Q8_0;
        let unpaged = CacheLayout { heads, page_rows, width, slots, context: page_rows, quantised };
        let Some(paging) = pass.paging else { return Ok(unpaged) };
        let (found, expected) = ([slots, page_rows], [paging.pages, paging.page_size]);
        require!(op, found == expected, "the cache's pages and their size are {found:?}, not {expected:?}");
        // Any slot may have pages, and those have been checked.
        Ok(CacheLayout { slots: i32::MAX as usize, context: paging.context, ..unpaged })
    }

    /// The tensor, for a native op to write and hand back. It is taken out, since the CPU would copy one
    /// that has another owner. `stand_in` can be any tensor that exists, which allocates nothing during a capture.
    pub(crate) fn take(&mut self, stand_in: &Tensor<1>) -> DispatchTensor {
        std::mem::replace(&mut self.values, stand_in.clone()).into_dispatch()
    }

    /// Takes back what a native op returned, and passes on its result.
    pub(crate) fn keep<const D: usize>(&mut self, (result, values): (DispatchTensor, DispatchTensor)) -> Tensor<D> {
        self.values = Tensor::from_dispatch(values);
        Tensor::from_dispatch(result)
    }

    fn check(&self, slot: usize, rows: usize) -> Result<()> {
        require!(Op::Copy, slot < self.dims[0], "the cache has {} slots, and none numbered {slot}", self.dims[0]);
        require!(Op::Copy, rows <= self.dims[2], "{rows} rows do not fit a cache of {}", self.dims[2]);
        Ok(())
    }

    /// The start of a slot's first head, and the distance to the next.
    fn heads_of(&self, slot: usize) -> [usize; 2] {
        let [_, heads, rows, width] = self.dims;
        let head = rows * self.held_as.row_length(width);
        [slot * heads * head, head]
    }

    /// The first `rows` rows of every head.
    fn region(&self, rows: usize, from: [usize; 2], to: [usize; 2]) -> Region {
        Region { count: self.dims[1], length: rows * self.held_as.row_length(self.dims[3]), from, to }
    }

    /// Copies a region of `source`, or else of this cache itself.
    fn copy(&mut self, source: Option<&Self>, region: Region) -> Result<()> {
        copy_region(&mut self.values, source.map(|source| &source.values), region)
    }
}

/// Copies a region of `source`, or else of `target` itself, into the buffer of `target`.
pub(super) fn copy_region(target: &mut Tensor<1>, source: Option<&Tensor<1>>, region: Region) -> Result<()> {
    if region.count * region.length == 0 {
        return Ok(());
    }
    if Ops::default().runs_native(Op::Copy, None, target.dtype(), &[target.device()])? {
        // The CPU would copy a tensor that has another owner.
        let own = std::mem::replace(target, Tensor::empty([1], &Device::flex())).into_dispatch();
        *target = Tensor::from_dispatch(match source {
            Some(source) => Dispatch::copy(own, source.clone().into_dispatch(), region),
            None => Dispatch::copy_within(own, region),
        });
        return Ok(());
    }
    for [from, to] in region.starts() {
        let values = source.unwrap_or(target).clone().narrow(0, from, region.length);
        target.inplace(|target| target.slice_assign(to..to + region.length, values));
    }
    Ok(())
}

impl Clone for Cache {
    fn clone(&self) -> Self {
        let mut copy = Self::of_type(self.dims, self.held_as, &self.values.device());
        let whole = Region { count: 1, length: self.values.dims()[0], from: [0, 0], to: [0, 0] };
        copy.copy(Some(self), whole).expect("one device, under a policy that falls back");
        copy
    }
}
