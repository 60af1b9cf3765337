//! Reading `config.json`: the settings that architectures share, under their Hugging Face names, and
//! the checks for those they add.

use burn_moe_checkpoint::one_line;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::load::Quantization;
pub use crate::yarn::Yarn;
use crate::{Error, Result};

/// The largest size of a dimension: far above any published model, and low enough that products of
/// sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// Reads the keys that `T` declares, taking a whole float such as `20.0` for an integer. An error names the key.
pub fn parse<T: DeserializeOwned>(config: &Value) -> Result<T> {
    serde_path_to_error::deserialize(with_integers(config)).map_err(|error| Error::Config(one_line(&error)))
}

/// Reads one key as [`parse`] does, unless it is absent or null.
pub fn read<T: DeserializeOwned>(config: &Value, key: &str) -> Result<Option<T>> {
    parse(&config[key]).map_err(|error| Error::Config(format!("{key}: {error}")))
}

/// A copy of `value` in which every whole float is an integer.
pub(crate) fn with_integers(value: &Value) -> Value {
    // An f64 holds every integer below this.
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => Value::Array(items.iter().map(with_integers).collect()),
        Value::Object(members) => {
            Value::Object(members.iter().map(|(key, member)| (key.clone(), with_integers(member))).collect())
        }
        _ => match value.as_f64() {
            Some(number) if number.fract() == 0.0 && number.abs() < EXACT => Value::from(number as i64),
            _ => value.clone(),
        },
    }
}

/// Refuses a null at a dotted path, for a setting whose default would be a guess that no tensor's shape checks.
pub fn refuse_null(config: &Value, path: &str) -> Result<()> {
    check(!at(config, path).is_some_and(Value::is_null), || format!("{path} is null, but must have a value"))
}

fn at<'a>(config: &'a Value, path: &str) -> Option<&'a Value> {
    config.pointer(&format!("/{}", path.replace('.', "/")))
}

/// The setting at a dotted path, unless it is absent or null.
pub fn setting<'a>(config: &'a Value, path: &str) -> Option<&'a Value> {
    at(config, path).filter(|found| !found.is_null())
}

/// Refuses the setting at a dotted path by name, unless it is absent, null or `supported`.
pub fn require(config: &Value, path: &str, supported: impl Into<Value>) -> Result<()> {
    let supported = supported.into();
    match setting(config, path) {
        Some(found)
            if *found != supported && found.as_f64().is_none_or(|number| Some(number) != supported.as_f64()) =>
        {
            Err(Error::Config(format!("{path} = {found} is not supported")))
        }
        _ => Ok(()),
    }
}

/// Checks that a size is neither zero nor absurd.
pub fn check_size(key: &str, size: usize) -> Result<()> {
    check_range(key, size, MAX_SIZE)
}

/// Checks that a count is from 1 to `most`.
pub fn check_range(key: &str, count: usize, most: usize) -> Result<()> {
    check((1..=most).contains(&count), || format!("{key} is {count}, but must be from 1 to {most}"))
}

/// Fails with `problem` unless the condition holds.
pub fn check(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Config(problem())) }
}

/// The section that holds the RoPE settings: `rope_scaling` if it has any, as in transformers, else the
/// newer `rope_parameters`.
pub fn rope_section(config: &Value) -> Result<&'static str> {
    let stated =
        setting(config, "rope_scaling").is_some_and(|section| section.as_object().is_none_or(|it| !it.is_empty()));
    let name = if stated { "rope_scaling" } else { "rope_parameters" };
    let flat = |section: &Value| section.as_object().is_some_and(|it| !it.values().any(Value::is_object));
    check(setting(config, name).is_none_or(flat), || format!("{name} must be one object of settings for all layers"))?;
    Ok(name)
}

/// Refuses a `partial_rotary_factor` other than 1, for models that apply RoPE to whole heads.
pub fn require_whole_rotation(config: &Value) -> Result<()> {
    require(config, "partial_rotary_factor", 1.0)?;
    require(config, &format!("{}.partial_rotary_factor", rope_section(config)?), 1.0)
}

/// A positive RoPE setting, from [`rope_section`] or else from the top level of `config`.
pub fn rope_setting(config: &Value, key: &str) -> Result<Option<f32>> {
    let Some(found) = setting(config, &format!("{}.{key}", rope_section(config)?)).or(setting(config, key)) else {
        return Ok(None);
    };
    let positive = found.as_f64().map(|number| number as f32).filter(|&number| number > 0.0 && number.is_finite());
    positive.map(Some).ok_or_else(|| Error::Config(format!("{key} is {found}, but must be a positive number")))
}

/// A positive RoPE setting, from [`rope_section`] or else from the top level, or `default` if neither has the key. A
/// null is refused, unless the other place has a value.
pub fn rope_setting_or(config: &Value, key: &str, default: f32) -> Result<f32> {
    if let Some(found) = rope_setting(config, key)? {
        return Ok(found);
    }
    refuse_null(config, &format!("{}.{key}", rope_section(config)?))?;
    refuse_null(config, key)?;
    Ok(default)
}

/// The base of the RoPE frequencies. The default is 10,000, as in transformers.
pub fn rope_theta(config: &Value) -> Result<f32> {
    rope_setting_or(config, "rope_theta", 10_000.0)
}

/// RoPE's inverse frequencies, `[rotated / 2]`: `theta^(-2i / rotated)` for each pair of the `rotated` elements, in F32
/// as transformers computes it.
pub fn rotary_frequencies(theta: f32, rotated: usize) -> Vec<f32> {
    (0..rotated / 2).map(|i| theta.powf((2 * i) as f32 / rotated as f32).recip()).collect()
}

/// The settings of `config.json` that every decoder-only model has.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// Rows of the embedding, which may be more than the tokenizer has tokens.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// The number of decoder layers.
    pub num_hidden_layers: usize,
    /// The longest sequence that the model was trained for.
    pub max_position_embeddings: usize,
    /// The epsilon that every RMSNorm adds to the mean square.
    #[serde(default = "default_epsilon")]
    pub rms_norm_eps: f32,
    /// Whether the LM head shares the embedding's weights.
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

fn default_epsilon() -> f32 {
    1e-6
}

impl DecoderConfig {
    /// Reads the decoder's settings from `config.json`, and refuses those that no architecture here supports.
    pub fn from_json(config: &Value) -> Result<Self> {
        require(config, "hidden_act", "silu")?;
        require(config, "is_causal", true)?;
        for flag in ["attention_bias", "mlp_bias", "use_sliding_window"] {
            require(config, flag, false)?;
        }
        Quantization::from_json(config)?;
        let decoder: Self = parse(config)?;
        check_range("vocab_size", decoder.vocab_size, MAX_VOCABULARY)?;
        check_size("hidden_size", decoder.hidden_size)?;
        check_range("num_hidden_layers", decoder.num_hidden_layers, MAX_LAYERS)?;
        check_range("max_position_embeddings", decoder.max_position_embeddings, i32::MAX as usize)?;
        let epsilon = decoder.rms_norm_eps;
        check((0.0..f32::INFINITY).contains(&epsilon), || {
            format!("rms_norm_eps ({epsilon}) is negative or not finite")
        })?;
        Ok(decoder)
    }
}

/// The sizes of grouped-query attention (GQA), and its RoPE.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of KV heads, which divides the number of query heads.
    pub num_key_value_heads: usize,
    /// Width of a head.
    pub head_dim: usize,
    /// Base of the RoPE frequencies.
    pub rope_theta: f32,
    /// The share of a head's elements that RoPE rotates.
    pub partial_rotary_factor: f32,
    pub(crate) yarn: Option<Yarn>,
}

impl AttentionConfig {
    /// Reads the attention settings from `config.json`. Without `head_dim` or a default for it, a head's width is
    /// `hidden_size / num_attention_heads`. Scaled RoPE is refused.
    pub fn from_json(config: &Value, default_head_dim: Option<usize>) -> Result<Self> {
        for key in ["rope_type", "type"] {
            require(config, &format!("{}.{key}", rope_section(config)?), "default")?;
        }
        Self::unscaled(config, default_head_dim)
    }

    /// [`from_json`](Self::from_json) for a model that supports YaRN, which also lengthens the `decoder`'s context. Its
    /// state must take the [`rotary_factor`](Self::rotary_factor).
    pub fn with_yarn(config: &Value, default_head_dim: Option<usize>, decoder: &mut DecoderConfig) -> Result<Self> {
        let mut yarn = Yarn::from_json(config)?;
        if let Some(yarn) = &mut yarn {
            for key in ["mscale", "mscale_all_dim"] {
                require(config, &format!("{}.{key}", rope_section(config)?), Value::Null)?;
            }
            let longest = &mut decoder.max_position_embeddings;
            let stretched = *yarn.original_max_position_embeddings.get_or_insert(*longest as f64) * yarn.factor;
            *longest = (stretched as usize).clamp(*longest, i32::MAX as usize);
        }
        Ok(Self { yarn, ..Self::unscaled(config, default_head_dim)? })
    }

    fn unscaled(config: &Value, default_head_dim: Option<usize>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stated {
            hidden_size: usize,
            num_attention_heads: usize,
            num_key_value_heads: Option<usize>,
            head_dim: Option<usize>,
        }

        let Stated { hidden_size, num_attention_heads: heads, num_key_value_heads, head_dim } = parse(config)?;
        check_size("num_attention_heads", heads)?;
        let shared = num_key_value_heads.unwrap_or(heads);
        let head_dim = head_dim.or(default_head_dim).unwrap_or(hidden_size / heads);
        check_size("head_dim", head_dim)?;
        check(heads.is_multiple_of(shared), || {
            format!("num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({shared})")
        })?;
        let attention = Self {
            hidden_size,
            num_attention_heads: heads,
            num_key_value_heads: shared,
            head_dim,
            rope_theta: rope_theta(config)?,
            partial_rotary_factor: rope_setting(config, "partial_rotary_factor")?.unwrap_or(1.0),
            yarn: None,
        };
        let rotated = attention.rotated();
        check((2..=head_dim).contains(&rotated) && rotated.is_multiple_of(2), || {
            format!("head_dim and partial_rotary_factor call for rotating {rotated} of {head_dim} elements in pairs")
        })?;
        Ok(attention)
    }

    fn rotated(&self) -> usize {
        (self.head_dim as f32 * self.partial_rotary_factor) as usize
    }

    /// RoPE's inverse frequencies, one for each rotated pair of a head's elements.
    pub fn frequencies(&self) -> Vec<f32> {
        let theta = self.rope_theta;
        self.yarn
            .map_or_else(|| rotary_frequencies(theta, self.rotated()), |yarn| yarn.frequencies(theta, self.rotated()))
    }

    /// The factor on RoPE's cosines and sines, which is 1 without YaRN.
    pub fn rotary_factor(&self) -> f32 {
        self.yarn.map_or(1.0, |yarn| yarn.rotary_factor())
    }
}
