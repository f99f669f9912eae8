//! Model families as data: what each calls its config fields and tensors.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Affine, Spec, Weight, safetensors::TensorIndex};
use crate::domain::{Result, ensure, fail};

/// What a tensor does, in one vocabulary for every family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Embedding,
    PositionEmbedding,
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOutput,
    MlpNorm,
    Gate,
    Up,
    Down,
    FinalNorm,
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

pub struct Family {
    /// `model_type` in config.json.
    pub name: &'static str,
    /// The family's names for config fields, and the common ones.
    pub aliases: &'static [(&'static str, &'static str)],
    /// What transformers assumes for an omitted field, as JSON.
    pub defaults: &'static str,
    pub norm: NormKind,
    /// Tensor names, less a wrapper's prefix and `.weight`. `#` is the layer. Roles that share a
    /// tensor lie one after another in it.
    tensors: &'static [(&'static [Role], &'static str)],
    /// Whether the blocks' matrices are stored with a row an input.
    transposed: bool,
}

use Role::*;

pub const FAMILIES: &[Family] = &[
    Family {
        name: "llama",
        aliases: &[("rms_norm_eps", "norm_eps")],
        defaults: r#"{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
            "hidden_act": "silu", "max_position_embeddings": 2048, "norm_eps": 1e-6, "rope_theta": 10000,
            "tie_word_embeddings": false}"#,
        norm: NormKind::Rms,
        tensors: &[
            (&[Embedding], "embed_tokens"),
            (&[AttentionNorm], "layers.#.input_layernorm"),
            (&[Query], "layers.#.self_attn.q_proj"),
            (&[Key], "layers.#.self_attn.k_proj"),
            (&[Value], "layers.#.self_attn.v_proj"),
            (&[AttentionOutput], "layers.#.self_attn.o_proj"),
            (&[MlpNorm], "layers.#.post_attention_layernorm"),
            (&[Gate], "layers.#.mlp.gate_proj"),
            (&[Up], "layers.#.mlp.up_proj"),
            (&[Down], "layers.#.mlp.down_proj"),
            (&[FinalNorm], "norm"),
        ],
        transposed: false,
    },
    Family {
        name: "gpt2",
        aliases: &[
            ("n_embd", "hidden_size"),
            ("n_inner", "intermediate_size"),
            ("n_layer", "num_hidden_layers"),
            ("n_head", "num_attention_heads"),
            ("n_positions", "max_position_embeddings"),
            ("activation_function", "hidden_act"),
            ("layer_norm_epsilon", "norm_eps"),
        ],
        defaults: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_act": "gelu_new",
            "max_position_embeddings": 1024, "norm_eps": 1e-5, "tie_word_embeddings": true}"#,
        norm: NormKind::Layer,
        tensors: &[
            (&[Embedding], "wte"),
            (&[PositionEmbedding], "wpe"),
            (&[AttentionNorm], "h.#.ln_1"),
            (&[Query, Key, Value], "h.#.attn.c_attn"),
            (&[AttentionOutput], "h.#.attn.c_proj"),
            (&[MlpNorm], "h.#.ln_2"),
            (&[Up], "h.#.mlp.c_fc"),
            (&[Down], "h.#.mlp.c_proj"),
            (&[FinalNorm], "ln_f"),
        ],
        transposed: true,
    },
];

impl Role {
    /// Outputs and inputs. The vocabulary's size is whatever the tensor says.
    fn shape(self, spec: &Spec) -> (Option<usize>, usize) {
        match self {
            Embedding | Head => (None, spec.width),
            PositionEmbedding => (Some(spec.max_positions), spec.width),
            AttentionNorm | MlpNorm | FinalNorm => (Some(spec.width), 1),
            Query => (Some(spec.heads * spec.head_width), spec.width),
            Key | Value => (Some(spec.key_heads * spec.head_width), spec.width),
            AttentionOutput => (Some(spec.width), spec.heads * spec.head_width),
            Gate | Up => (Some(spec.neurons), spec.width),
            Down => (Some(spec.width), spec.neurons),
        }
    }
}

type Located = BTreeMap<(Role, Option<usize>), Affine>;

impl Family {
    pub fn has(&self, role: Role) -> bool {
        self.tensors.iter().any(|(roles, _)| roles.contains(&role))
    }

    /// Finds every tensor that the spec calls for, and checks its shape.
    pub(super) fn locate(&self, spec: &Spec, index: &TensorIndex) -> Result<Located> {
        let prefix = self.prefix(index)?;
        let mut located = Located::new();
        let head = index.names().find_map(|name| name.strip_suffix(".weight").filter(|stem| stem.ends_with("lm_head")));
        if let Some(head) = head {
            self.place(&[Head], None, head, spec, index, &mut located)?;
        }
        for (roles, template) in self.tensors {
            let stem = |layer: usize| format!("{prefix}{}", template.replace('#', &layer.to_string()));
            let stored = |layer| index.get(&format!("{}.weight", stem(layer))).map(|found| found.is_some());
            if template.contains('#') {
                for layer in 0..spec.layers {
                    self.place(roles, Some(layer), &stem(layer), spec, index, &mut located)?;
                }
                let (layers, extra) = (spec.layers, stem(spec.layers));
                ensure!(
                    !stored(layers)?,
                    BadCheckpoint,
                    "config.json says {layers} layers, but the weights also hold {extra}"
                );
            } else if let Some(head) = head.filter(|_| **roles == [Embedding] && spec.tied && stored(0) == Ok(false)) {
                self.place(roles, None, head, spec, index, &mut located)?;
            } else {
                self.place(roles, None, &stem(0), spec, index, &mut located)?;
            }
        }
        Ok(located)
    }

    /// What stands before the family's names, such as `model.` or `module.transformer.`.
    fn prefix<'a>(&self, index: &'a TensorIndex) -> Result<&'a str> {
        let landmarks = self.tensors.iter().filter(|(_, template)| template.contains('#'));
        let landmarks = landmarks.map(|(_, template)| format!("{}.weight", template.replace('#', "0"))).collect_vec();
        let prefixes =
            index.names().flat_map(|name| landmarks.iter().filter_map(move |end| name.strip_suffix(end.as_str())));
        match prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).unique().collect_vec().as_slice() {
            [prefix] => Ok(prefix),
            [] => fail!(
                BadCheckpoint,
                "config.json says {}, but the weights hold no tensor such as {}",
                self.name,
                landmarks[0]
            ),
            several => {
                fail!(BadCheckpoint, "the weights hold several models, under {}", several.iter().take(4).join(" and "))
            }
        }
    }

    fn place(
        &self,
        roles: &[Role],
        layer: Option<usize>,
        stem: &str,
        spec: &Spec,
        index: &TensorIndex,
        located: &mut Located,
    ) -> Result<()> {
        let Some(weight) = index.get(&format!("{stem}.weight"))? else {
            fail!(BadCheckpoint, "tensor {stem}.weight is missing from the weights")
        };
        let inputs = roles[0].shape(spec).1;
        let weight = if self.transposed && layer.is_some() && inputs > 1 { weight.transpose() } else { weight };
        let heights = roles.iter().map(|role| role.shape(spec).0.unwrap_or(weight.rows())).collect_vec();
        check_shape(&weight, (heights.iter().sum(), inputs))?;
        let bias = index.get(&format!("{stem}.bias"))?;
        bias.iter().try_for_each(|bias| check_shape(bias, (weight.rows(), 1)))?;
        let mut start = 0;
        for (role, height) in roles.iter().zip(heights) {
            let part = |whole: &Weight| whole.narrow(start..start + height);
            located.insert((*role, layer), Affine { weight: part(&weight), bias: bias.as_ref().map(part) });
            start += height;
        }
        Ok(())
    }
}

fn check_shape(weight: &Weight, (rows, columns): (usize, usize)) -> Result<()> {
    ensure!(
        (weight.rows(), weight.columns()) == (rows, columns),
        BadCheckpoint,
        "tensor {} is {} x {}, but config.json calls for {rows} x {columns}",
        weight.name(),
        weight.rows(),
        weight.columns()
    );
    Ok(())
}
