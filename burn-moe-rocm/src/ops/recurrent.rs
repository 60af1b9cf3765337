//! The ops of a Gated DeltaNet layer. A sequence's state starts afresh at position 0. At any other position it must
//! hold exactly the tokens before, since it cannot be cut back as a KV cache can.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use crate::error::require;
use crate::extension::{Delta, MoeOps};
use crate::{Cache, CacheType, DeviceInfo, Op, Ops, Places, Result, composable};

/// Which key head each head of [`Ops::delta_rule`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeySharing {
    /// Head `h` reads `h / (heads / key_heads)`, as in Hugging Face checkpoints.
    Grouped,
    /// Head `h` reads `h % key_heads`, as in GGUF files.
    Cycled,
}

impl KeySharing {
    /// The number of neighbouring heads that read the same key head.
    pub(crate) fn run(self, heads: usize, key_heads: usize) -> usize {
        if self == Self::Grouped { heads / key_heads } else { 1 }
    }
}

impl Ops {
    /// A causal convolution of each channel, then SiLU: `r(silu(Σⱼ taps[j]·x[t − (n − 1) + j]))`.
    ///
    /// `x` is `[tokens, channels]` and `taps` is `[n, channels]`. `state` is `[slots, 1, n − 1, channels]`,
    /// and holds each sequence's last inputs.
    pub fn causal_conv(&self, x: Tensor<2>, taps: Tensor<2>, state: &mut Cache, places: &Places) -> Result<Tensor<2>> {
        let native = self.convolves_natively(&x, &taps, state, places)?;
        require_whole_runs(Op::CausalConv, native, &x, places)?;
        Ok(if x.dims().contains(&0) {
            x
        } else if native {
            let taps = taps.cast(DType::F32).flatten(0, 1);
            let past = state.take(&taps);
            let table = places.table.tensor().into_dispatch();
            state.keep(Dispatch::causal_conv(
                x.into_dispatch(),
                taps.into_dispatch(),
                past,
                table,
                state.dims,
                places.shape,
            ))
        } else {
            composable::causal_conv(x, taps, state, places)
        })
    }

    /// The gated delta rule, from `[tokens, 2·key_heads·key_width + heads·width]` (all queries, then all keys,
    /// then all values) to `[tokens, heads·width]`.
    ///
    /// `state` is F32 `[slots, heads, width, key_width]`. `a` and `b` are `[tokens, heads]`; `rate`, which is
    /// negative, and `bias` are `[heads]`. Each head reads the key head that `sharing` says, and computes
    ///
    /// ```text
    /// k ← k / sqrt(Σk² + 1e-6)    q ← q / sqrt(Σq² + 1e-6) / sqrt(key_width)
    /// S ← S · exp(rate · softplus(a + bias))
    /// S ← S + sigmoid(b) · (v − S·k) · kᵀ
    /// out = r(S·q)
    /// ```
    ///
    /// On a GPU, [`Schedule::Direct`](crate::Schedule::Direct) takes one token at a time, and
    /// [`Schedule::Tiled`](crate::Schedule::Tiled) regroups the same sums into chunks of tokens.
    pub fn delta_rule(
        &self,
        qkv: Tensor<2>,
        [a, b]: [Tensor<2>; 2],
        [rate, bias]: [Tensor<1>; 2],
        sharing: KeySharing,
        state: &mut Cache,
        places: &Places,
    ) -> Result<Tensor<2>> {
        let (call, native) = self.check_delta_rule(&qkv, [&a, &b], [&rate, &bias], sharing, state, places)?;
        let [_, heads, width, key_width] = state.dims;
        require_whole_runs(Op::DeltaRule(key_width, width), native, &qkv, places)?;
        let [rate, bias] = [rate, bias].map(|values| values.cast(DType::F32));
        Ok(if call.pass.tokens == 0 {
            Tensor::zeros([0, heads * width], (&qkv.device(), qkv.dtype()))
        } else if native {
            let past = state.take(&rate);
            let table = places.table.tensor().into_dispatch();
            let [qkv, a, b] = [qkv, a, b].map(Tensor::into_dispatch);
            let [rate, bias] = [rate, bias].map(Tensor::into_dispatch);
            state.keep(Dispatch::delta_rule(qkv, a, b, rate, bias, past, table, call))
        } else {
            composable::delta_rule(qkv, [a, b], [rate, bias], state, places, call)
        })
    }

    /// Checks the arguments of [`causal_conv`](Self::causal_conv), and says whether native code runs it.
    pub(super) fn convolves_natively(
        &self,
        x: &Tensor<2>,
        taps: &Tensor<2>,
        state: &Cache,
        places: &Places,
    ) -> Result<bool> {
        let op = Op::CausalConv;
        let [tokens, channels] = x.dims();
        let [count, tapped] = taps.dims();
        require!(
            op,
            (2..=16).contains(&count) && channels == tapped,
            "the taps are {:?}, not 2 to 16 of {channels} channels",
            taps.dims()
        );
        let (found, expected) = (
            (state.dims, state.held_as),
            ([state.dims[0].max(1), 1, count - 1, channels], CacheType::Float(x.dtype())),
        );
        require!(op, found == expected, "the state is {found:?}, not {expected:?}");
        places.check(op, tokens)?;
        self.runs_native(
            op,
            None,
            x.dtype(),
            &[x.device(), taps.device(), state.values.device(), places.table.tensor().device()],
        )
    }

    /// Checks the arguments of [`delta_rule`](Self::delta_rule). Returns the call, and whether native code runs it.
    pub(super) fn check_delta_rule(
        &self,
        qkv: &Tensor<2>,
        [a, b]: [&Tensor<2>; 2],
        [rate, bias]: [&Tensor<1>; 2],
        sharing: KeySharing,
        state: &Cache,
        places: &Places,
    ) -> Result<(Delta, bool)> {
        let [tokens, channels] = qkv.dims();
        let dims @ [_, heads, width, key_width] = state.dims;
        let dtype = qkv.dtype();
        let op = Op::DeltaRule(key_width, width);
        require!(
            op,
            !dims.contains(&0) && state.held_as == CacheType::Float(DType::F32),
            "the state must be F32 and not empty"
        );
        let key_heads = channels.saturating_sub(heads * width) / (2 * key_width);
        let fits = channels == 2 * key_heads * key_width + heads * width && heads.is_multiple_of(key_heads);
        require!(op, fits, "{channels} channels are not the queries, keys and values of a state of {dims:?}");
        for (name, found) in [("a", (a.dims(), a.dtype())), ("b", (b.dims(), b.dtype()))] {
            require!(op, found == ([tokens, heads], dtype), "{name} is {found:?}, not {:?}", ([tokens, heads], dtype));
        }
        require!(
            op,
            rate.dims() == [heads] && bias.dims() == [heads],
            "rate and bias must have one value for each of {heads} heads"
        );
        places.check(op, tokens)?;
        let devices = [
            qkv.device(),
            a.device(),
            b.device(),
            rate.device(),
            bias.device(),
            state.values.device(),
            places.table.tensor().device(),
        ];
        let native = self.runs_native(op, None, dtype, &devices)?;

        let call = Delta {
            state: dims,
            key_heads,
            sharing,
            pass: places.shape,
            schedule: self.schedule,
            relaxed: self.relaxed,
        };
        Ok((call, native))
    }
}

/// A GPU's separate kernels keep all of each run in their state.
fn require_whole_runs(op: Op, native: bool, x: &Tensor<2>, places: &Places) -> Result<()> {
    let can_keep_less = !native || DeviceInfo::of(&x.device()).is_host;
    require!(op, can_keep_less || !places.is_tentative(), "on a GPU, only `gated_delta_net` runs a tentative pass");
    Ok(())
}
