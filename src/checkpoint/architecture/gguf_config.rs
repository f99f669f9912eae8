//! A GGUF's metadata as a config, with what llama.cpp's converter did to the tensors.

use serde_json::{Map, Value, json};

use super::{config::Config, family::Family};
use crate::{
    checkpoint::container::{Metadata, TensorIndex},
    domain::{Result, ensure},
};

/// Keys under the architecture's name, and the config fields that they are.
const FIELDS: [(&str, &str); 21] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "norm_eps"),
    ("attention.layer_norm_epsilon", "norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.clamp_kqv", "clip_qkv"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("use_parallel_residual", "use_parallel_residual"),
    ("rope.freq_base", "rope_theta"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_count", "n_shared_experts"),
    ("leading_dense_block_count", "first_k_dense_replace"),
];

/// Those that are rotary settings.
const ROTARY_FIELDS: [(&str, &str); 7] = [
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.attn_factor", "attention_factor"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

/// Architectures whose query and key rows the converter permutes, to turn neighbouring coordinates.
const PERMUTED: [&str; 4] = ["llama", "smollm3", "internlm2", "deepseek"];

pub fn read(architecture: &str, metadata: &Metadata, index: &TensorIndex) -> Result<Option<(&'static Family, Config)>> {
    let start = format!("{architecture}.");
    let get = |key: &str| metadata.get(&format!("{start}{key}"));
    let size = |key: &str| get(key).as_u64().unwrap_or(0);
    let is_mixtral = architecture == "llama" && size("expert_count") > 0;
    let family = if is_mixtral { Family::named("mixtral") } else { Family::of_gguf(architecture) };
    let Some(family) =
        family.filter(|_| !get("feed_forward_length").is_array() && !get("attention.head_count_kv").is_array())
    else {
        return Ok(None);
    };

    // llama.cpp's defaults are not always those of transformers.
    let mut fields = json!({"num_key_value_heads": null, "head_dim": null, "sliding_window": null, "norm_topk_prob": architecture == "qwen3moe"});
    let mut rotary = json!({});
    for (key, value) in metadata.under(&start) {
        let field = |table: &[(&str, &'static str)]| table.iter().find(|(own, _)| *own == key).map(|(_, field)| *field);
        match (key, field(&FIELDS), field(&ROTARY_FIELDS)) {
            (_, Some(field), _) => fields[field] = value.clone(),
            (_, _, Some(field)) => rotary[field] = value.clone(),
            ("expert_shared_feed_forward_length", ..) => fields["shared_expert_intermediate_size"] = value.clone(),
            ("rope.freq_base_swa", ..) => fields["rope_local_base_freq"] = value.clone(),
            ("expert_weights_norm", ..) => fields["norm_topk_prob"] = value.clone(),
            _ if key.ends_with("rope_pattern") || key == "rope.pattern" => {
                fields["no_rope_layers"] =
                    value.as_array().into_iter().flatten().map(|turns| u8::from(*turns == true)).collect()
            }
            ("expert_weights_scale" | "expert_gating_func" | "expert_group_count" | "expert_group_used_count", ..)
                if value.as_f64() == Some(1.0) => {}
            // llama.cpp works out the amplitude of YaRN itself.
            ("rope.scaling.yarn_attn_factor", ..) => {}
            ("attention.causal", ..) if *value == true => {}
            ("vocab_size" | "attention.value_length" | "pooling_type" | "n_deepstack_layers", ..) => {}
            ("rope.dimension_count" | "rope.dimension_sections" | "rope.scaling.finetuned", ..) => {}
            _ => fields["not_implemented"] = format!("the GGUF key {start}{key:.60}").into(),
        }
    }
    rotary["rope_type"] = match rotary["rope_type"].as_str() {
        Some("none") => "default",
        None if rotary["factor"].as_f64().is_none_or(|factor| factor == 0.0) => "default",
        stated => stated.unwrap_or("linear"),
    }
    .into();
    if architecture == "gemma3" && size("attention.sliding_window") == 0 {
        fields["sliding_window_pattern"] = 1.into();
    }
    let by_heads = size("embedding_length") / size("attention.head_count").max(1);
    let head_width = get("attention.key_length").as_u64().unwrap_or(by_heads);
    if let Some(turning) = get("rope.dimension_count").as_u64() {
        fields["partial_rotary_factor"] = (turning as f64 / head_width.max(1) as f64).into();
    }
    if family.defaults.contains_key("query_pre_attn_scalar") {
        // The file does not hold it. As in llama.cpp, the 27B models are known by their depth.
        let is_27b = matches!((architecture, size("block_count")), ("gemma2", 46) | ("gemma3", 62));
        fields["query_pre_attn_scalar"] = if is_27b { by_heads } else { head_width }.into();
    }
    let factors = |name: &str| -> Result<Value> {
        let Some(stored) = index.get(name) else { return Ok(Value::Null) };
        ensure!(
            stored.count() as u64 <= head_width.min(1 << 17),
            BadCheckpoint,
            "tensor {name} has more factors than a head has coordinates"
        );
        Ok(stored.all_values()?.into())
    };
    fields["frequency_divisors"] = factors("rope_freqs.weight")?;
    rotary["short_factor"] = factors("rope_factors_short.weight")?;
    if !rotary["short_factor"].is_null() {
        rotary["rope_type"] = "longrope".into();
    }
    fields["rope_scaling"] = rotary;

    let mut facts =
        json!({"gains_less_one": false, "row_an_input": false, "fused_by_head": false, "tie_word_embeddings": true});
    if PERMUTED.contains(&architecture) {
        facts["rotary_in_pairs"] = true.into();
    } else if !get("rope.dimension_sections").is_null() {
        // The converter has already moved a multimodal GLM's pairs into halves.
        facts["rotary_in_pairs"] = false.into();
    }
    let [fields, facts] = [fields, facts].map(serde_json::from_value::<Map<_, _>>);
    Config::new(family, fields?, facts?)
        .map(|config| Some((family, config)))
        .map_err(|error| error.about("the GGUF's metadata, read as a config"))
}
