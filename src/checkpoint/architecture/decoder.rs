//! A config, reduced to the numbers that a forward pass needs.

use super::{
    Rotary,
    config::{Config, Windows},
};
use crate::domain::{Code, Error, Result, ensure};

#[derive(Clone, Debug)]
pub struct Decoder {
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub max_positions: usize,
    pub block_norm_eps: f64,
    pub final_norm_eps: f64,
    pub activation: Activation,
    pub embedding_scale: f64,
    /// Attention and the MLP both read the block's input.
    pub parallel: bool,
    /// Queries, keys and values are held within this of zero.
    pub clip: Option<f64>,
    /// A cap c turns x into c · tanh(x / c).
    pub score_cap: Option<f64>,
    pub logit_cap: Option<f64>,
    pub experts_a_token: usize,
    /// Whether the weights of a token's experts are scaled to add up to 1.
    pub renormalise: bool,
    pub rotaries: Vec<Rotary>,
    pub attention: Vec<Attention>,
}

/// How one layer attends.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// What scores are multiplied by.
    pub scale: f64,
    /// How many tokens a token sees, itself among them.
    pub window: usize,
    /// Which of the decoder's rotaries it has.
    pub rotary: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

pub(super) fn not_implemented(what: impl std::fmt::Display) -> Error {
    Code::UnsupportedArchitecture
        .because(format!("the checkpoint asks for {what}, which is not implemented; a quick attribution still works"))
}

impl Decoder {
    pub(super) fn read(config: &Config, learned_positions: bool) -> Result<Self> {
        if let Some(what) = &config.not_implemented {
            return Err(not_implemented(what));
        }
        let layers = config.num_hidden_layers;
        let lists = [config.layer_types.as_ref().map(Vec::len), config.no_rope_layers.as_ref().map(Vec::len)];
        ensure!(
            lists.into_iter().flatten().all(|length| length == layers),
            BadCheckpoint,
            "config.json gives {layers} layers, but its layer_types or no_rope_layers lists another number"
        );
        let positive = [
            config.query_pre_attn_scalar,
            config.attn_logit_softcapping,
            config.final_logit_softcapping,
            config.clip_qkv,
        ];
        ensure!(
            config.norm_eps >= 0.0 && positive.into_iter().flatten().all(|value| value > 0.0),
            BadCheckpoint,
            "config.json gives a norm epsilon, attention scale, soft cap or clip that is not positive"
        );
        let rotaries = match learned_positions {
            true => Vec::new(),
            false => vec![Rotary::read(config, false)?, Rotary::read(config, true)?],
        };
        let attention = |layer: usize| {
            let window = config.sliding_window.filter(|window| *window > 0 && config.use_sliding_window != Some(false));
            let sliding = is_sliding(config, layer)?;
            let listed = config.no_rope_layers.as_ref().map(|turning| turning[layer] != 0);
            let turns =
                listed.unwrap_or(!config.no_rope_layer_interval.is_some_and(|every| (layer + 1).is_multiple_of(every)));
            let by_width = config.query_pre_attn_scalar.unwrap_or(config.head_width() as f64).sqrt();
            let by_width = if config.scale_attn_weights == Some(false) { 1.0 } else { by_width };
            let by_depth = if config.scale_attn_by_inverse_layer_idx { (layer + 1) as f64 } else { 1.0 };
            Ok(Attention {
                scale: 1.0 / (by_width * by_depth),
                window: window.filter(|_| sliding).unwrap_or(usize::MAX),
                rotary: (turns && !learned_positions).then_some(sliding.into()),
            })
        };
        Ok(Self {
            heads: config.heads(),
            key_heads: config.key_heads(),
            head_width: config.head_width(),
            max_positions: rotaries.iter().map(|rotary| rotary.reach).min().unwrap_or(config.max_position_embeddings),
            block_norm_eps: config.block_norm_eps.unwrap_or(config.norm_eps),
            final_norm_eps: config.norm_eps,
            activation: activation(config)?,
            embedding_scale: if config.scaled_embedding { (config.hidden_size as f64).sqrt() } else { 1.0 },
            parallel: config.use_parallel_residual,
            clip: config.clip_qkv,
            score_cap: config.attn_logit_softcapping,
            logit_cap: config.final_logit_softcapping,
            experts_a_token: config.num_experts_per_tok,
            renormalise: config.norm_topk_prob
                && !(config.lone_expert_keeps_its_weight && config.num_experts_per_tok == 1),
            attention: (0..layers).map(attention).collect::<Result<_>>()?,
            rotaries,
        })
    }
}

fn is_sliding(config: &Config, layer: usize) -> Result<bool> {
    Ok(match (config.layer_types.as_ref().map(|types| types[layer].as_str()), config.windows) {
        (Some("sliding_attention"), _) | (None, Windows::All) => true,
        (Some("full_attention"), _) => false,
        (Some(other), _) => return Err(not_implemented(format!("layers of the type {other:.60}"))),
        (None, Windows::FromMax) => layer >= config.max_window_layers,
        (None, Windows::EvenBelowMax) => layer.is_multiple_of(2) && layer < config.max_window_layers,
        (None, Windows::AllButEvery(every)) => {
            !(layer + 1).is_multiple_of(config.sliding_window_pattern.unwrap_or(every))
        }
    })
}

fn activation(config: &Config) -> Result<Activation> {
    match config.hidden_act.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" if !config.gelu_means_tanh => Ok(Activation::Gelu),
        "gelu" | "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        other => Err(not_implemented(format!("the activation {other:.60}"))),
    }
}
