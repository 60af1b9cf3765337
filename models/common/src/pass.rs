use std::sync::{Mutex, PoisonError};

use burn::tensor::{Device, Int, Tensor};
use burn_moe_rocm::{Ids, Place, Places};

use crate::{Error, Result};

/// The tokens of one forward pass, from any number of sequences, on the device.
#[derive(Debug)]
pub struct Pass {
    pub(crate) ids: Ids,
    places: Vec<Place>,
    /// Those, on each device that has run a layer of it.
    uploaded: Mutex<Vec<(Device, Places)>>,
    pub(crate) outputs: Option<Ids>,
}

impl Pass {
    /// The most tokens that a plan counts scratch memory for. Feed a longer prompt in several passes.
    pub const MAX_TOKENS: usize = 4096;
    /// The most rows of logits that it counts, unless there are more sequences.
    pub const MAX_OUTPUTS: usize = 256;
    /// From this many tokens on, experts that live on the CPU are copied to the GPU, a layer at a time.
    pub(crate) const STREAMING_TOKENS: usize = 1024;

    /// Each token's id and place, with each sequence's tokens together and in order. The pass gives
    /// logits for all of them.
    pub fn new(tokens: &[(u32, Place)], device: &Device) -> Result<Self> {
        let (ids, places) = split(tokens);
        let uploaded = Mutex::new(vec![(device.clone(), Places::new(&places, device)?)]);
        Ok(Self { ids: Ids::new(&ids, device), places, uploaded, outputs: None })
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

    /// Replaces the tokens with as many others, in the buffers that a captured graph reads.
    pub fn overwrite(&mut self, tokens: &[(u32, Place)]) -> Result<()> {
        let (ids, places) = split(tokens);
        self.move_to(&places)?;
        Ok(self.ids.overwrite(&ids)?)
    }

    /// [`overwrite`](Self::overwrite), with ids that are on the device already.
    pub fn overwrite_with(&mut self, ids: Tensor<1, Int>, places: &[Place]) -> Result<()> {
        self.move_to(places)?;
        Ok(self.ids.overwrite_with(ids)?)
    }

    fn move_to(&mut self, places: &[Place]) -> Result<()> {
        let uploaded = self.uploaded.get_mut().unwrap_or_else(PoisonError::into_inner);
        uploaded.iter_mut().try_for_each(|(_, uploaded)| uploaded.overwrite(places))?;
        self.places = places.to_vec();
        Ok(())
    }

    pub(crate) fn with_places<T>(&self, device: &Device, work: impl FnOnce(&Places) -> Result<T>) -> Result<T> {
        let mut uploaded = self.uploaded.lock().unwrap_or_else(PoisonError::into_inner);
        match uploaded.iter().find(|(known, _)| known == device) {
            Some((_, places)) => work(places),
            None => work(&uploaded.push_mut((device.clone(), Places::new(&self.places, device)?)).1),
        }
    }
}

fn split(tokens: &[(u32, Place)]) -> (Vec<i32>, Vec<Place>) {
    tokens.iter().map(|&(id, place)| (id.cast_signed(), place)).unzip()
}
