//! YaRN, the RoPE scaling that stretches positions to a longer context. It applies at every position.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use crate::Result;
use crate::config::{check, parse, refuse_null, require, rope_section, rotary_frequencies, setting};

/// YaRN's settings, under their names in `rope_scaling`. The defaults are those of DeepSeek's own code.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Yarn {
    pub(crate) factor: f64,
    pub(crate) original_max_position_embeddings: Option<f64>,
    pub(crate) beta_fast: Option<f64>,
    pub(crate) beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl Yarn {
    /// Reads the settings from `rope_scaling`, or the newer `rope_parameters`. `None` if RoPE is not scaled.
    pub fn from_json(config: &Value) -> Result<Option<Self>> {
        let section = rope_section(config)?;
        let mut found = None;
        for key in ["type", "rope_type"].map(|key| format!("{section}.{key}")) {
            if setting(config, &key).is_some_and(|kind| kind != "default") {
                require(config, &key, "yarn")?;
                require(config, &format!("{section}.attention_factor"), Value::Null)?;
                require(config, &format!("{section}.truncate"), true)?;
                refuse_null(config, &format!("{section}.original_max_position_embeddings"))?;
                found = Some(parse::<Self>(&config[section])?);
            }
        }
        if let Some(yarn) = found {
            let sizes = [Some(yarn.factor), yarn.original_max_position_embeddings, yarn.beta_fast, yarn.beta_slow];
            check(sizes.into_iter().flatten().all(|size| size > 0.0), || {
                format!("YaRN's settings must be positive: {yarn:?}")
            })?;
        }
        Ok(found)
    }

    fn magnitude(&self, strength: f64) -> f64 {
        1.0 + 0.1 * strength * self.factor.max(1.0).ln()
    }

    /// The factor on attention's softmax scale, from `mscale_all_dim`.
    pub fn score_factor(&self) -> f32 {
        self.magnitude(self.mscale_all_dim.unwrap_or(0.0)).powi(2) as f32
    }

    /// The factor on RoPE's cosines and sines, from `mscale` and `mscale_all_dim`.
    pub fn rotary_factor(&self) -> f32 {
        (self.magnitude(self.mscale.unwrap_or(1.0)) / self.magnitude(self.mscale_all_dim.unwrap_or(0.0))) as f32
    }

    /// RoPE's inverse frequencies under YaRN, `[rotated / 2]`. Fast pairs keep their frequency, slow ones have it
    /// divided by the factor, and a ramp joins them.
    pub fn frequencies(&self, theta: f32, rotated: usize) -> Vec<f32> {
        // The pair that makes this many turns over the original context.
        let original = self.original_max_position_embeddings.unwrap_or(4096.0);
        let pair = |turns: f64| rotated as f64 * (original / (TAU * turns)).ln() / (2.0 * f64::from(theta).ln());
        let low = pair(self.beta_fast.unwrap_or(32.0)).floor().max(0.0) as f32;
        let high = pair(self.beta_slow.unwrap_or(1.0)).ceil().min(rotated as f64 - 1.0) as f32;
        let span = if high == low { 0.001 } else { high - low };
        let blend = |(i, frequency): (usize, f32)| {
            let slow = ((i as f32 - low) / span).clamp(0.0, 1.0);
            frequency / self.factor as f32 * slow + frequency * (1.0 - slow)
        };
        rotary_frequencies(theta, rotated).into_iter().enumerate().map(blend).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_settings_give_the_published_ramp_and_scale() {
        let scaling = serde_json::json!({ "type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707 });
        let yarn = Yarn::from_json(&serde_json::json!({ "rope_scaling": scaling })).unwrap().unwrap();
        assert!((yarn.score_factor() - 1.59).abs() < 1e-3);
        assert!((yarn.score_factor() / 192f32.sqrt() - 0.11472).abs() < 1e-5);
        assert_eq!(yarn.rotary_factor(), 1.0);

        let (stretched, plain) = (yarn.frequencies(1e4, 64), rotary_frequencies(1e4, 64));
        let kept = (0..32).filter(|&i| stretched[i] == plain[i]).count();
        let slowed = (0..32).filter(|&i| stretched[i] == plain[i] / 40.0).count();
        assert_eq!((kept, slowed), (11, 9), "the ramp runs from pair 10 to pair 23");
    }
}
