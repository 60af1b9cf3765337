//! A packed weight that the CPU reads from GGML's own blocks, so that it can stay in a mapped file.

use std::fmt;

use burn::module::{Module, Param, ParamId};
use burn::tensor::{Bytes, DType, Device, Int, Tensor, TensorData};
use burn_flex::Flex;

use super::{Values, Weight};
use crate::packed::row_bytes;
use crate::{Encoding, Error, Packed, Result};

/// GGML's blocks for a whole `[experts, out, in]` weight, as a flat U8 tensor on the CPU.
#[derive(Clone)]
pub(super) struct Blocks {
    pub bytes: Tensor<1, Int>,
    pub encoding: Encoding,
    pub shape: [usize; 3],
}

impl Blocks {
    pub fn repack(&self) -> Packed {
        // `to_data` would copy them first.
        let stored = self.bytes.clone().try_into_primitive::<Flex>().expect("blocks stay on the CPU");
        let length = stored.bytes().len() / self.shape[0] / self.shape[1];
        Packed::from_blocks(self.encoding, self.shape, |row| &stored.bytes()[row * length..][..length])
            .expect("the size has been checked")
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} blocks", self.encoding)
    }
}

impl Weight {
    /// A weight on the CPU that reads `blocks` where they are: all the rows of `[experts, out, in]` in one of
    /// [`Encoding::BLOCKS`], as GGML stores them. That takes no memory if they are a mapped file, but is slower.
    ///
    /// Saving it, or moving it to another device, makes it an ordinary packed weight.
    pub fn mapped(blocks: Bytes, encoding: Encoding, shape: [usize; 3], dtype: DType) -> Result<Self> {
        let (found, expected) = (blocks.len(), shape[0] * shape[1] * row_bytes(encoding, shape)?);
        if found != expected || found == 0 {
            return Err(Error::Weight(format!("{encoding} of shape {shape:?} takes {expected} bytes, not {found}")));
        }
        let host = Device::flex();
        let words = encoding.bytes(shape)? as usize / 4;
        let bytes = Tensor::from_data(TensorData::from_bytes(blocks, [found], DType::U8), (&host, DType::U8));
        let (blocks, kept) = (Blocks { bytes: bytes.clone(), encoding, shape }, Blocks { bytes, encoding, shape });
        let fill = move |device: &Device, _| Tensor::from_data(kept.repack().into_data(), (device, DType::I32));
        let words = Param::uninitialized(ParamId::new(), fill, host, false, [words].into());
        Ok(Self { blocks: Some(blocks), ..Self::packed(words, encoding, shape, dtype) })
    }

    /// The parameter of a [`mapped`](Self::mapped) weight. Asking for its value makes the copy that mapping avoids.
    pub fn unfilled(&self) -> Option<ParamId> {
        let Values::Packed(words) = &self.values else { return None };
        (self.blocks.is_some() && !words.is_initialized() && crate::DeviceInfo::of(&self.device()).is_host)
            .then_some(words.id)
    }

    pub(super) fn blocks(&self) -> Option<&Blocks> {
        self.unfilled().and(self.blocks.as_ref())
    }

    /// A copy on another device. Unlike `to_device`, it leaves a mapped weight as it is.
    pub(crate) fn copied_to(&self, device: &Device) -> Self {
        match self.blocks() {
            Some(blocks) => {
                Self { lora: self.lora.clone().to_device(device), ..blocks.repack().into_weight(self.dtype(), device) }
            }
            None => self.clone().to_device(device),
        }
    }
}
