//! Running a model across devices. A *stage* is a run of layers that stays on one device, so one graph can hold it.
//!
//! This is for burn-moe's sessions. Architectures and applications need none of it.

mod crossing;
mod experts;

use burn::tensor::{Device, Tensor};
use burn_moe_rocm::Ids;
pub use crossing::Crossing;
pub use experts::Branch;
pub(crate) use experts::{Block, sparse_block};

use crate::layers::Residual;
use crate::{LanguageModel, Pass, Result, State};

/// How far a stage has taken a pass.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "it is only ever returned")]
pub enum Reached {
    /// To its end: the `[outputs, vocab_size]` logits, or the residual stream if another process has the next layers.
    Logits(Tensor<2>),
    /// To where the residual stream must leave its device.
    Boundary(Boundary),
}

/// Where a pass goes on.
#[derive(Clone, Debug)]
pub struct Boundary {
    /// The residual stream, and any experts on the CPU whose result is still to be added, with its scale.
    stream: Tensor<2>,
    waiting: Option<(experts::HostExperts, f32)>,
    /// The next layer. After the last come the logits.
    pub layer: usize,
    /// The device of that layer.
    pub device: Device,
}

impl Boundary {
    /// The `[tokens, hidden_size]` of the residual stream.
    pub fn dims(&self) -> [usize; 2] {
        self.stream.dims()
    }

    /// The way by which the residual stream comes to the host.
    pub fn crossing(&self) -> Crossing {
        Crossing::new(self.stream.clone(), self.waiting.clone())
    }
}

/// Takes a pass through its stages, and returns its logits. `stage` runs, captures or replays one of them: the first
/// from the token ids, and each other from the boundary that the one before reached.
pub fn walk<E>(
    mut stage: impl FnMut(Option<Boundary>) -> std::result::Result<Reached, E>,
) -> std::result::Result<Tensor<2>, E> {
    let mut from = None;
    loop {
        match stage(from)? {
            Reached::Logits(logits) => return Ok(logits),
            Reached::Boundary(boundary) => from = Some(boundary),
        }
    }
}

/// Runs a whole pass, launching each op.
pub fn forward<M: LanguageModel + ?Sized>(model: &M, pass: &Pass, state: &mut State) -> Result<Tensor<2>> {
    walk(|from| {
        let from = from.map(|from| from.crossing().arrive(&from.device).map(|stream| (from.layer, stream)));
        run(model, from.transpose()?, pass, state)
    })
}

/// Runs passes that follow each other, each one stage behind the one before, so that several devices work at once. They
/// must all have the same stages. Returns each one's logits, and its final hidden states if the state has a tape.
pub fn overlapped(
    model: &dyn LanguageModel,
    passes: &[Pass],
    state: &mut State,
) -> Result<Vec<(Tensor<2>, Option<Tensor<2>>)>> {
    let (mut unstarted, mut crossing, mut ends) = (passes.iter(), Vec::new(), Vec::new());
    while ends.len() < passes.len() {
        // Reading a stream waits for all that its device has queued, so every stream is read before any launch.
        let arrive =
            |(pass, from): (_, Boundary)| Ok((pass, Some((from.layer, from.crossing().arrive(&from.device)?))));
        let arrived = crossing.drain(..).map(arrive).collect::<Result<Vec<_>>>()?;
        for (pass, from) in arrived.into_iter().chain(unstarted.next().map(|pass| (pass, None))) {
            match run(model, from, pass, state)? {
                Reached::Logits(logits) => ends.push((logits, state.tape.as_mut().and_then(|tape| tape.hidden.take()))),
                Reached::Boundary(boundary) => crossing.push((pass, boundary)),
            }
        }
    }
    Ok(ends)
}

/// Runs one stage: from the pass's token ids, or from a layer with the residual stream that was handed over to it.
pub fn run<M: LanguageModel + ?Sized>(
    model: &M,
    from: Option<(usize, Tensor<2>)>,
    pass: &Pass,
    state: &mut State,
) -> Result<Reached> {
    let handed = state.held.as_ref().zip(pass.stream.as_ref()).map(|(held, stream)| (held.start, stream.tensor()));
    let (mut layer, mut x) = match from.or(handed) {
        Some((layer, x)) => (layer, Residual::new(x)),
        None => (0, model.embed(pass.ids.tensor())?),
    };
    loop {
        let device = state.device(layer).unwrap_or_else(|| model.vocabulary().device());
        let (stream, branch) = x.parts();
        if let Some((experts, scale)) = branch.and_then(|(branch, scale)| Some((branch.on_host()?, *scale))) {
            let waiting = Some((experts.clone(), scale));
            return Ok(Reached::Boundary(Boundary { stream: stream.clone(), waiting, layer, device }));
        } else if state.held.as_ref().is_some_and(|held| layer == held.end) {
            return x.into_tensor().map(Reached::Logits);
        } else if stream.device() != device {
            return Ok(Reached::Boundary(Boundary { stream: x.into_tensor()?, waiting: None, layer, device }));
        } else if layer >= model.config().num_hidden_layers {
            let wanted = pass.outputs.as_ref().map(Ids::tensor);
            let hidden = match &mut state.tape {
                Some(tape) => {
                    let all = tape.hidden.insert(model.final_norm(x)?).clone();
                    wanted.into_iter().fold(all, |all, tokens| all.select(0, tokens))
                }
                None => model.final_norm(wanted.into_iter().try_fold(x, Residual::select)?)?,
            };
            state.trace_hidden(|| Ok(hidden.clone()))?;
            return model.logits(hidden).map(Reached::Logits);
        }
        state.trace_hidden(|| x.clone().into_tensor())?;
        x = pass.with_places(&device, |places| model.layer(layer, x, places, state))?;
        layer += 1;
    }
}

/// The size of the graph that decodes `count` of at most `most` sequences: 1, 2, 3, 4, 6, 8, 12, 16 and so on, or `most`.
pub fn padded_batch(count: usize, most: usize) -> usize {
    burn_moe_rocm::size_class(count).min(most)
}

/// The devices that a model's layers and its vocabulary are on, the vocabulary's first.
pub fn devices(model: &dyn LanguageModel) -> Vec<Device> {
    let mut devices = vec![model.vocabulary().device()];
    for device in model.state_layout().devices {
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
    devices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_graphs_serve_every_batch_with_little_padding() {
        let mut sizes: Vec<usize> = (1..=200).map(|count| padded_batch(count, 200)).collect();
        assert!((1..).zip(&sizes).all(|(count, &size)| count <= size && 2 * size < 3 * count));
        sizes.dedup();
        assert_eq!(sizes, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 200]);
    }
}
