//! config.json, reduced to the numbers that the arithmetic needs.

use std::f64::consts::TAU;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    NormKind, Role,
    family::{FAMILIES, Family},
};
use crate::domain::{Code, Error, Result, ensure, fail};

const MAX_LAYERS: usize = 1024;
/// The widest real MLP has 53,248 neurons, and the neuron match holds 3 KB for each.
const MAX_DIMENSION: usize = 1 << 17;

#[derive(Clone, Debug)]
pub struct Spec {
    pub layers: usize,
    pub width: usize,
    pub neurons: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub max_positions: usize,
    pub norm: NormKind,
    pub norm_eps: f64,
    pub tied: bool,
    /// What only a forward pass needs is refused only by a forward pass.
    pub activation: Result<Activation>,
    pub positions: Result<Positions>,
    scale_scores: bool,
    scale_scores_by_depth: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Positions {
    Learned,
    /// Radians a position, for each pair of a head's coordinates.
    Rotary(Vec<f64>),
}

/// The config under its common names, over the family's defaults.
#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: Option<usize>,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    norm_eps: f64,
    hidden_act: String,
    tie_word_embeddings: bool,
    rope_theta: Option<f64>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<Map<String, Value>>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    quantization_config: Option<Value>,
}

impl Spec {
    pub(super) fn read(json: &Value) -> Result<(&'static Family, Self)> {
        let Some(name) = json["model_type"].as_str() else {
            fail!(UnsupportedArchitecture, "config.json has no model_type, so the architecture is unknown")
        };
        let Some(family) = FAMILIES.iter().find(|family| family.name == name) else {
            let known = FAMILIES.iter().map(|family| family.name).join(", ");
            fail!(UnsupportedArchitecture, "the architecture {name:?} is not supported; these are: {known}")
        };
        let config = Config::read(family, json)?;
        if let Some(quantization) = &config.quantization_config {
            let method = quantization["quant_method"].as_str().unwrap_or("an unnamed method");
            fail!(
                UnsupportedFormat,
                "the weights are packed by {method}, which is not supported; save them as f32, f16 or bf16"
            );
        }
        let (layers, width, heads) = (config.num_hidden_layers, config.hidden_size, config.num_attention_heads);
        let neurons = config.intermediate_size.unwrap_or(width.saturating_mul(4));
        let key_heads = config.num_key_value_heads.unwrap_or(heads);
        let head_width = config.head_dim.unwrap_or(width / heads.max(1));
        ensure!(
            (1..=MAX_LAYERS).contains(&layers),
            BadCheckpoint,
            "config.json gives {layers} layers; the limit is 1 to {MAX_LAYERS}"
        );
        for (what, size) in [
            ("width", width),
            ("MLP size", neurons),
            ("head count", heads),
            ("key head count", key_heads),
            ("head size", head_width),
        ] {
            ensure!(
                (1..=MAX_DIMENSION).contains(&size),
                BadCheckpoint,
                "config.json gives a {what} of {size}; the limit is 1 to {MAX_DIMENSION}"
            );
        }
        ensure!(
            heads.is_multiple_of(key_heads),
            BadCheckpoint,
            "config.json gives {heads} heads, which {key_heads} key heads do not divide"
        );
        let spec = Self {
            layers,
            width,
            neurons,
            heads,
            key_heads,
            head_width,
            max_positions: config.max_position_embeddings,
            norm: family.norm,
            norm_eps: config.norm_eps,
            tied: config.tie_word_embeddings,
            activation: config.activation(),
            positions: if family.has(Role::PositionEmbedding) {
                Ok(Positions::Learned)
            } else {
                config.rotary(head_width)
            },
            scale_scores: config.scale_attn_weights.unwrap_or(true),
            scale_scores_by_depth: config.scale_attn_by_inverse_layer_idx.unwrap_or(false),
        };
        Ok((family, spec))
    }

    /// What attention scores are multiplied by.
    pub fn score_scale(&self, layer: usize) -> f64 {
        let by_width = if self.scale_scores { (self.head_width as f64).sqrt() } else { 1.0 };
        let by_depth = if self.scale_scores_by_depth { (layer + 1) as f64 } else { 1.0 };
        1.0 / (by_width * by_depth)
    }
}

fn unsupported(what: String) -> Error {
    Code::UnsupportedArchitecture
        .because(format!("config.json asks for {what}, which is not implemented; a quick attribution still works"))
}

impl Config {
    fn read(family: &Family, json: &Value) -> Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_str(family.defaults)?;
        for (key, value) in json.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            let common = family.aliases.iter().find(|(own, _)| own == key).map_or(key.as_str(), |(_, common)| common);
            fields.insert(common.into(), value.clone());
        }
        // Where both spellings stand, transformers takes the older one.
        if fields.contains_key("rope_scaling") {
            fields.remove("rope_parameters");
        }
        serde_path_to_error::deserialize(Value::Object(fields))
            .map_err(|error| Code::BadCheckpoint.because(format!("config.json: {error}")))
    }

    fn activation(&self) -> Result<Activation> {
        match self.hidden_act.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
            "relu" => Ok(Activation::Relu),
            other => Err(unsupported(format!("the activation {other:?}"))),
        }
    }

    fn rotary(&self, head_width: usize) -> Result<Positions> {
        ensure!(
            head_width.is_multiple_of(2),
            BadCheckpoint,
            "rotary positions need an even head size, not {head_width}"
        );
        let field = |key: &str| self.rope_parameters.as_ref().and_then(|fields| fields.get(key));
        let number = |key: &str| {
            let value = field(key).and_then(Value::as_f64).filter(|value| *value > 0.0);
            value.ok_or_else(|| {
                Code::BadCheckpoint.because(format!("config.json's rotary settings need a positive {key}"))
            })
        };
        let theta = number("rope_theta").or_else(|error| self.rope_theta.ok_or(error))?;
        let plain = (0..head_width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_width as f64));
        let frequencies = match field("rope_type").or(field("type")).and_then(Value::as_str).unwrap_or("default") {
            // Dynamic scaling begins past the longest input, which is refused.
            "default" | "dynamic" => plain.collect(),
            "linear" => {
                let factor = number("factor")?;
                plain.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let (factor, low, high) = (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
                let context = number("original_max_position_embeddings")?;
                let blend = |frequency: f64| {
                    let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / factor)
                };
                plain.map(blend).collect()
            }
            other => return Err(unsupported(format!("{other:?} rotary scaling"))),
        };
        Ok(Positions::Rotary(frequencies))
    }
}
