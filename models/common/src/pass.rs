use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_moe_rocm::{GraphInput, Ids, PageTable, Place, PlaceTable, Places, size_class};

use crate::{Error, Result};

/// The tokens of one forward pass, from any number of sequences, on the device.
#[derive(Debug)]
pub struct Pass {
    pub(crate) ids: Ids,
    places: PlaceTable,
    /// The places, on each device that has run a layer of the pass.
    uploaded: Mutex<Vec<(Device, Places)>>,
    pub(crate) outputs: Option<Ids>,
    /// The residual stream, if another process has run the layers before this one's.
    pub(crate) stream: Option<GraphInput>,
}

impl Pass {
    /// The most tokens that a plan counts scratch memory for. Feed a longer prompt in several passes.
    pub const MAX_TOKENS: usize = 4096;
    /// The most rows of logits that a plan counts, besides one for each sequence.
    pub const MAX_OUTPUTS: usize = 256;
    /// From this many tokens on, experts that live on the CPU are copied to the GPU, a layer at a time.
    pub(crate) const STREAMING_TOKENS: usize = 1024;

    /// Each token's id and place, with each sequence's tokens together and in order. The pass gives
    /// logits for all of them.
    pub fn new(tokens: &[(u32, Place)], device: &Device) -> Result<Self> {
        Self::paged(tokens, None, None, device)
    }

    /// [`new`](Self::new), for a state whose keys and values are in these pages. With counts that are `kept`, it is
    /// [tentative](PlaceTable::keeping).
    #[doc(hidden)]
    pub fn paged(
        tokens: &[(u32, Place)],
        pages: Option<&PageTable>,
        kept: Option<&[usize]>,
        device: &Device,
    ) -> Result<Self> {
        let (ids, places) = split(tokens);
        let places = table(&places, pages, kept)?;
        let uploaded = Mutex::new(vec![(device.clone(), places.upload(device))]);
        Ok(Self { ids: Ids::new(&ids, device), places, uploaded, outputs: None, stream: None })
    }

    /// What the choice of kernels depends on: the classes of its places, and of the rows of logits if those are fewer.
    #[doc(hidden)]
    pub fn size_classes(&self) -> [usize; 4] {
        let [tokens, longest, mean] = self.uploaded.lock().unwrap_or_else(PoisonError::into_inner)[0].1.size_classes();
        [tokens, longest, mean, self.outputs.as_ref().map_or(0, |rows| size_class(rows.tensor().dims()[0]))]
    }

    /// Gives logits only for the tokens at these indices of the pass.
    pub fn with_outputs(self, tokens: &[usize]) -> Result<Self> {
        let [count] = self.ids.tensor().dims();
        if let Some(token) = tokens.iter().find(|&&token| token >= count) {
            return Err(Error::Request(format!("a pass of {count} tokens has no token {token}")));
        }
        let tokens: Vec<i32> = tokens.iter().map(|&token| token as i32).collect();
        Ok(Self { outputs: Some(Ids::new(&tokens, &self.ids.tensor().device())), ..self })
    }

    /// Replaces the tokens with as many others, in the buffers that a captured graph reads. `drawn` are ids on the
    /// device that take the place of those in `tokens`.
    #[doc(hidden)]
    pub fn overwrite(
        &mut self,
        tokens: &[(u32, Place)],
        drawn: Option<Tensor<1, Int>>,
        pages: Option<&PageTable>,
        kept: Option<&[usize]>,
    ) -> Result<()> {
        let (ids, places) = split(tokens);
        self.places = table(&places, pages, kept)?;
        let uploaded = self.uploaded.get_mut().unwrap_or_else(PoisonError::into_inner);
        uploaded.iter_mut().try_for_each(|(_, uploaded)| uploaded.overwrite_with(&self.places))?;
        Ok(match drawn {
            Some(drawn) => self.ids.overwrite_with(drawn),
            None => self.ids.overwrite(&ids),
        }?)
    }

    /// Makes it start from a residual stream of this width, which is zeros until it is [set](Self::set_stream).
    #[doc(hidden)]
    pub fn with_stream(self, width: usize, dtype: DType) -> Self {
        let ids = self.ids.tensor();
        Self { stream: Some(GraphInput::new([ids.dims()[0], width], dtype, &ids.device())), ..self }
    }

    /// Writes the rows of its first tokens in any dtype, and zeros for those that only pad it.
    #[doc(hidden)]
    pub fn set_stream(&mut self, rows: TensorData) -> Result<()> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        let (shape @ [tokens, width], dtype) = stream.form();
        let mut bytes = rows.convert_dtype(dtype).as_bytes().to_vec();
        bytes.resize(tokens * width * dtype.size(), 0);
        Ok(stream.overwrite(TensorData::from_bytes_vec(bytes, shape, dtype))?)
    }

    /// The tokens' ids.
    #[doc(hidden)]
    pub fn ids(&self) -> Tensor<1, Int> {
        self.ids.tensor()
    }

    #[doc(hidden)]
    pub fn with_places<T>(&self, device: &Device, work: impl FnOnce(&Places) -> Result<T>) -> Result<T> {
        let mut uploaded = self.uploaded.lock().unwrap_or_else(PoisonError::into_inner);
        match uploaded.iter().find(|(known, _)| known == device) {
            Some((_, places)) => work(places),
            None => work(&uploaded.push_mut((device.clone(), self.places.upload(device))).1),
        }
    }
}

fn table(places: &[Place], pages: Option<&PageTable>, kept: Option<&[usize]>) -> Result<PlaceTable> {
    Ok(kept.into_iter().try_fold(PlaceTable::new(places, pages)?, PlaceTable::keeping)?)
}

fn split(tokens: &[(u32, Place)]) -> (Vec<i32>, Vec<Place>) {
    tokens.iter().map(|&(id, place)| (id.cast_signed(), place)).unzip()
}
