//! config.json under common names, over its family's defaults, and the shapes that it calls for.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::family::{Family, Role};
use crate::domain::{Code, Result, ensure};

pub const MAX_LAYERS: usize = 1024;
/// The widest real MLP has 53,248 neurons, and the neuron match holds 3 KB for each.
pub const MAX_DIMENSION: usize = 1 << 17;
/// All of a layer's experts together. The largest real ones have 790,000.
pub const MAX_NEURONS: usize = 1 << 20;
/// Over all layers. The largest real model has 23,000.
pub const MAX_EXPERTS: usize = 1 << 16;

/// Where a multimodal config keeps that of its language model.
const TOWERS: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// Fields that every family reads. As in transformers, a family ignores those of other families.
const COMMON: [&str; 7] = [
    "intermediate_size",
    "num_key_value_heads",
    "head_dim",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "partial_rotary_factor",
];

/// Fields where null means "none" rather than "the default".
const NULLABLE: [&str; 6] = [
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
];

/// Fields that would change the arithmetic of any family, each with the one value that does not.
const NOT_IMPLEMENTED: &str = r#"{"use_bidirectional_attention": false, "is_causal": true, "add_cross_attention": false,
    "is_encoder_decoder": false, "alibi": false, "scoring_func": "softmax", "topk_method": "greedy", "use_mla": false,
    "routed_scaling_factor": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1, "logit_scale": 1,
    "scale_emb": 1, "attention_multiplier": null, "scale_depth": null, "attention_chunk_size": null, "per_layer_config": null}"#;

/// Which layers have the sliding window, where `layer_types` does not say.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Windows {
    #[default]
    All,
    FromMax,
    EvenBelowMax,
    AllButEvery(usize),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    intermediate_size: Option<usize>,
    pub hidden_act: String,
    pub norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub use_parallel_residual: bool,
    pub final_logit_softcapping: Option<f64>,

    pub max_position_embeddings: usize,
    pub original_max_position_embeddings: Option<usize>,
    pub rope_theta: Option<f64>,
    pub rope_ratio: Option<f64>,
    pub rope_local_base_freq: Option<f64>,
    pub rope_parameters: Option<Map<String, Value>>,
    pub rope_scaling: Option<Map<String, Value>>,
    pub partial_rotary_factor: Option<f64>,
    pub no_rope_layers: Option<Vec<u8>>,
    pub no_rope_layer_interval: Option<usize>,

    pub sliding_window: Option<usize>,
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: usize,
    pub sliding_window_pattern: Option<usize>,
    pub layer_types: Option<Vec<String>>,
    pub query_pre_attn_scalar: Option<f64>,
    pub attn_logit_softcapping: Option<f64>,
    pub clip_qkv: Option<f64>,
    pub scale_attn_weights: Option<bool>,
    pub scale_attn_by_inverse_layer_idx: bool,

    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub norm_topk_prob: bool,
    moe_intermediate_size: Option<usize>,
    shared_expert_intermediate_size: usize,
    n_shared_experts: usize,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Vec<usize>,
    first_k_dense_replace: usize,
    moe_layer_freq: Option<usize>,

    // The rest are facts of a family or a format, which no config.json sets.
    pub layer_norm: bool,
    pub block_norm_eps: Option<f64>,
    /// Norms multiply by 1 + g.
    pub gains_less_one: bool,
    pub scaled_embedding: bool,
    pub gelu_means_tanh: bool,
    pub yarn_means_longrope: bool,
    /// The query and key norms take all heads at once.
    pub norm_across_heads: bool,
    pub lone_expert_keeps_its_weight: bool,
    pub windows: Windows,
    /// The blocks' matrices are stored transposed.
    pub row_an_input: bool,
    /// A fused tensor holds, for each key head, its queries, its key and its value.
    pub fused_by_head: bool,
    /// Rotary positions turn neighbouring coordinates, rather than the two halves of a head.
    pub rotary_in_pairs: bool,
    /// What each rotary frequency is divided by.
    pub frequency_divisors: Option<Vec<f64>>,
    /// What only a forward pass needs is refused only by a forward pass.
    pub not_implemented: Option<String>,
    #[serde(skip)]
    pub has_rotary_share: bool,
    #[serde(skip)]
    routed_attention: bool,
}

/// The config of the language model, which a multimodal one holds inside its own.
pub fn language_model(json: &Value) -> Value {
    let Some(Value::Object(tower)) = TOWERS.iter().map(|key| &json[key]).find(|tower| tower.is_object()) else {
        let mut flat = json.clone();
        if json["model_type"] == "llava" {
            flat["model_type"] = "llama".into();
        }
        return flat;
    };
    let mut tower = tower.clone();
    // LLaVA's configs leave out whatever is a default, the family too.
    let outer = json["model_type"].as_str().unwrap_or("");
    tower.entry("model_type").or_insert_with(|| if outer.contains("llava") { "llama" } else { outer }.into());
    if json["tie_word_embeddings"] == true {
        tower.insert("tie_word_embeddings".into(), true.into());
    }
    tower.into()
}

impl Config {
    pub fn from_json(family: &Family, json: &Value) -> Result<Self> {
        let mut fields = Map::new();
        for (key, value) in json.as_object().into_iter().flatten() {
            let common = family.aliases.get(key).unwrap_or(key);
            let is_read = COMMON.contains(&common.as_str())
                || family.defaults.contains_key(common)
                || family.optional.contains(common);
            let unbounded = value["__float__"] == "Infinity";
            if is_read && NULLABLE.contains(&common.as_str()) {
                fields.insert(common.clone(), if unbounded { Value::Null } else { value.clone() });
            } else if is_read && !value.is_null() {
                fields.insert(common.clone(), value.clone());
            }
        }
        let everywhere: Map<String, Value> = serde_json::from_str(NOT_IMPLEMENTED)?;
        let refused = everywhere.iter().chain(&family.requires).find(|(key, neutral)| {
            let value = &json[key.as_str()];
            !value.is_null()
                && value != *neutral
                && value.as_f64().is_none_or(|number| Some(number) != neutral.as_f64())
        });
        let refusal = refused.map(|(key, _)| format!("{key} = {:.60}", json[key].to_string()));
        fields.insert("not_implemented".into(), refusal.into());
        Self::new(family, fields, Map::new())
    }

    /// `fields` stand over the family's defaults, and a format's `facts` over the family's own.
    pub fn new(family: &Family, fields: Map<String, Value>, facts: Map<String, Value>) -> Result<Self> {
        let own = |entries: &Map<String, Value>| -> Map<_, _> {
            entries
                .iter()
                .map(|(key, value)| (key.clone(), if value == "" { Value::Null } else { value.clone() }))
                .collect()
        };
        let all: Map<_, _> =
            own(&family.defaults).into_iter().chain(fields).chain(own(&family.fixed)).chain(facts).collect();
        let mut config: Self = serde_path_to_error::deserialize(Value::Object(all))
            .map_err(|error| Code::BadCheckpoint.because(format!("config.json: {error}")))?;
        config.has_rotary_share = family.defaults.contains_key("partial_rotary_factor");
        config.routed_attention = family.has(Role::AttentionRouter);
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<()> {
        let experts = self.num_experts;
        for (what, size, limit) in [
            ("layer count", self.num_hidden_layers, MAX_LAYERS),
            ("width", self.hidden_size, MAX_DIMENSION),
            ("MLP size", self.dense_neurons(), MAX_DIMENSION),
            ("expert size", self.expert_neurons(), MAX_DIMENSION),
            ("head count", self.heads(), MAX_DIMENSION),
            ("key head count", self.key_heads(), MAX_DIMENSION),
            ("head size", self.head_width(), MAX_DIMENSION),
            ("total of experts", experts.saturating_mul(self.num_hidden_layers).max(1), MAX_EXPERTS),
            ("total of expert neurons", experts.saturating_mul(self.expert_neurons()).max(1), MAX_NEURONS),
            ("shared expert size", self.shared_neurons().max(1), MAX_DIMENSION),
            ("count of experts a token", if experts > 0 { self.num_experts_per_tok } else { 1 }, experts.max(1)),
        ] {
            ensure!(
                (1..=limit).contains(&size),
                BadCheckpoint,
                "config.json gives a {what} of {size}; the limit is 1 to {limit}"
            );
        }
        let (heads, key_heads) = (self.heads(), self.key_heads());
        ensure!(
            heads.is_multiple_of(key_heads),
            BadCheckpoint,
            "config.json gives {heads} heads, which {key_heads} key heads do not divide"
        );
        Ok(())
    }

    pub fn heads(&self) -> usize {
        if self.routed_attention {
            self.key_heads().saturating_mul(self.num_experts_per_tok)
        } else {
            self.num_attention_heads
        }
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.heads().max(1))
    }

    fn dense_neurons(&self) -> usize {
        self.intermediate_size.unwrap_or(self.hidden_size.saturating_mul(4))
    }

    fn expert_neurons(&self) -> usize {
        self.moe_intermediate_size.unwrap_or(self.dense_neurons())
    }

    fn shared_neurons(&self) -> usize {
        self.shared_expert_intermediate_size.max(self.n_shared_experts.saturating_mul(self.expert_neurons()))
    }

    fn is_routed(&self, layer: usize) -> bool {
        self.num_experts > 0
            && layer >= self.first_k_dense_replace
            && layer.is_multiple_of(self.moe_layer_freq.unwrap_or(1))
            && (layer + 1).is_multiple_of(self.decoder_sparse_step.unwrap_or(1))
            && !self.mlp_only_layers.contains(&layer)
    }

    /// Outputs and inputs, or `None` if this layer has no such tensor. A vocabulary's size is given as 0,
    /// since it is whatever the tensor says.
    pub fn shape(&self, role: Role, layer: usize) -> Option<(usize, usize)> {
        use Role::*;
        let (width, head, routed) = (self.hidden_size, self.head_width(), self.is_routed(layer));
        let (queries, keys) = (self.heads() * head, self.key_heads() * head);
        let neurons = if routed { self.shared_neurons() } else { self.dense_neurons() };
        Some(match role {
            Gate | Up | Down if neurons == 0 => return None,
            SharedGate | Router | ExpertGate | ExpertUp | ExpertDown if !routed => return None,
            Embedding | Head => (0, width),
            PositionEmbedding => (self.max_position_embeddings, width),
            AttentionNorm | AttentionOutputNorm | MlpNorm | MlpOutputNorm | FinalNorm | AttentionBias | MlpBias => {
                (width, 1)
            }
            QueryNorm => (if self.norm_across_heads { queries } else { head }, 1),
            KeyNorm => (if self.norm_across_heads { keys } else { head }, 1),
            Query => (queries, width),
            Key | Value | ExpertQuery => (keys, width),
            AttentionOutput => (width, queries),
            ExpertOutput => (width, keys),
            Gate | Up => (neurons, width),
            Down => (width, neurons),
            SharedGate => (1, width),
            Router | AttentionRouter => (self.num_experts, width),
            ExpertGate | ExpertUp => (self.expert_neurons(), width),
            ExpertDown => (width, self.expert_neurons()),
        })
    }
}
