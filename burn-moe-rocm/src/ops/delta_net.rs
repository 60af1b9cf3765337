//! A Gated DeltaNet layer between its projections, as one op.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use crate::error::require;
use crate::extension::{DeltaLayer, MoeOps};
use crate::{Cache, KeySharing, Op, Ops, Places, Result, Schedule};

/// The values that a workgroup of any GPU can keep in shared memory, for all the tokens of a run.
const MOST_STAGED: usize = 7 << 10;

/// The small weights and the settings of [`Ops::gated_delta_net`].
#[derive(Clone, Debug)]
pub struct DeltaNetWeights {
    /// The convolution's, `[n, channels]`.
    pub taps: Tensor<2>,
    /// The decay rate of each head, which is negative.
    pub rate: Tensor<1>,
    /// What is added to `a` for each head.
    pub bias: Tensor<1>,
    /// The norm's gain, `[width]`.
    pub gain: Tensor<1>,
    /// The norm's epsilon.
    pub epsilon: f32,
    /// Which key head each head reads.
    pub sharing: KeySharing,
}

impl Ops {
    /// [`causal_conv`](Self::causal_conv) of `qkv`, then [`delta_rule`](Self::delta_rule) with `a` and `b`, then a
    /// [`gated_rms_norm`](Self::gated_rms_norm) of each head by `z`. The result has the shape of `z`,
    /// `[tokens, heads·width]`. If no sequence has over 8 tokens, a GPU takes one or two launches for it.
    ///
    /// The pass may be [tentative](crate::PlaceTable::keeping).
    ///
    /// # Errors
    ///
    /// Those of the three ops, before either cache is changed.
    pub fn gated_delta_net(
        &self,
        [qkv, z, a, b]: [Tensor<2>; 4],
        weights: DeltaNetWeights,
        [window, memory]: &mut [Cache; 2],
        places: &Places,
    ) -> Result<Tensor<2>> {
        let DeltaNetWeights { taps, rate, bias, gain, epsilon, sharing } = weights;
        let (rule, native) = self.check_delta_rule(&qkv, [&a, &b], [&rate, &bias], sharing, memory, places)?;
        let (tokens, [slots, heads, width, key_width]) = (rule.pass.tokens, rule.state);
        let op = Op::DeltaRule(key_width, width);
        let (found, expected) = ((z.dims(), z.dtype(), gain.dims()), ([tokens, heads * width], qkv.dtype(), [width]));
        require!(op, found == expected, "z and the gain are {found:?}, not {expected:?}");
        require!(op, window.dims[0] == slots, "the window has {} slots, but the state {slots}", window.dims[0]);
        let native = native
            & self.convolves_natively(&qkv, &taps, window, places)?
            & self.runs_native(op, None, z.dtype(), &[qkv.device(), z.device(), gain.device()])?;

        let staged = rule.pass.longest.next_power_of_two() * 2 * (key_width + heads / rule.key_heads * width);
        let is_short = (1..=Places::LONGEST_TENTATIVE).contains(&rule.pass.longest) && staged <= MOST_STAGED;
        let fuses = is_short && self.schedule != Some(Schedule::Tiled) || places.is_tentative() && tokens > 0;
        if !(native && fuses) {
            let qkv = self.causal_conv(qkv, taps, window, places)?;
            let recalled = self.delta_rule(qkv, [a, b], [rate, bias], sharing, memory, places)?;
            let [recalled, z] = [recalled, z].map(|values| values.reshape([tokens * heads, width]));
            return Ok(self.gated_rms_norm(recalled, z, gain, epsilon)?.reshape([tokens, heads * width]));
        }
        let call = DeltaLayer { rule, window: window.dims[2], epsilon };
        let (before, past) = (window.take(&rate), memory.take(&rate));
        let [qkv, z, a, b] = [qkv, z, a, b].map(Tensor::into_dispatch);
        let [taps, rate, bias, gain] =
            [taps.flatten(0, 1), rate, bias, gain].map(|it| it.cast(DType::F32).into_dispatch());
        let table = places.table.tensor().into_dispatch();
        let (result, after, present) =
            Dispatch::delta_net(qkv, z, a, b, taps, rate, bias, gain, before, past, table, call);
        window.values = Tensor::from_dispatch(after);
        Ok(memory.keep((result, present)))
    }
}
