//! Finds the embedding and the MLPs of an unknown architecture by their names and shapes.
//!
//! That is all that the neuron match needs.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    Located, NormKind, Place, Role, Tensors,
    config::{MAX_DIMENSION, MAX_EXPERTS, MAX_LAYERS, MAX_NEURONS},
};
use crate::{
    checkpoint::{Affine, packing::Packing},
    domain::{Result, ensure},
};

const EMBEDDINGS: &str =
    "embed_tokens wte word_embeddings embed_in tok_embeddings token_embd embeddings embedding embed shared";
const HEADS: &str = "lm_head embed_out output output_layer head";

/// Each name of an MLP's last matrix, with those of its first. A gate comes before its up projection.
const MLPS: [(&str, &str); 14] = [
    ("down_proj", "gate_proj gate_up_proj up_proj"),
    ("w2", "w1 w12 w13"),
    ("fc2", "fc1"),
    ("c_proj", "c_fc c_fc_0 w2"),
    ("dense_4h_to_h", "dense_h_to_4h"),
    ("fc_out", "fc_in"),
    ("wo", "wi_0 wi"),
    ("lin2", "lin1"),
    ("output_linear", "input_linear"),
    ("output.dense", "intermediate.dense"),
    ("ff_out", "ff_proj"),
    ("ffn_down", "ffn_gate ffn_up"),
    ("ffn_down_exps", "ffn_gate_exps ffn_up_exps"),
    ("ffn_down_shexp", "ffn_gate_shexp ffn_up_shexp"),
];

/// The norm before the MLP, likeliest first. The last few are for blocks with one norm.
const NORMS: &str = "pre_feedforward_layernorm ffn_norm ff_norm pre_ff_layernorm ln_2 norm2 norm_2 ln_mlp \
    post_attention_layernorm final_layer_norm layer.1.layer_norm attention.output.LayerNorm sa_layer_norm \
    input_layernorm ln_1 attn_norm";

pub struct Recognised {
    pub located: Located,
    pub layers: usize,
    pub width: usize,
    pub norm: NormKind,
}

/// The start of a block's names, and its number.
fn block_of(stem: &str) -> Option<(&str, usize)> {
    let mut at = 0;
    stem.split('.').find_map(|part| {
        let start = at;
        at += part.len() + 1;
        Some((&stem[..start], part.parse().ok().filter(|layer| *layer < MAX_LAYERS)?))
    })
}

pub fn recognise(tensors: &Tensors<'_>) -> Result<Option<Recognised>> {
    let stems = tensors.index.names().map(|name| Packing::stem(name).unwrap_or(name));
    let main = |stem: &str| Packing::main_tensor(tensors.index, stem);
    // An adapter's names differ from the base's in their wrappers, which end before the block.
    let read = |stem: &str, expert, local: &str, lookup| {
        let found = tensors.affine(stem, expert, false)?;
        found.map(|found| tensors.adapted(local, found, false, lookup)).transpose()
    };
    let outside_blocks = |names: &str, lookup| {
        let named = stems
            .clone()
            .filter(|stem| block_of(stem).is_none() && main(stem).is_some_and(|stored| stored.shape.len() == 2));
        let named =
            named.filter_map(|stem| Some((stem, names.split(' ').find(|name| stem.rsplit('.').next() == Some(name))?)));
        let largest = named.max_by_key(|(stem, _)| main(stem).map(|stored| stored.count()));
        largest.map_or(Ok(None), |(stem, local)| read(stem, None, local, lookup))
    };
    let Some(embedding) = outside_blocks(EMBEDDINGS, true)? else { return Ok(None) };
    let width = embedding.weight.columns();

    // A vision tower or an encoder has blocks too. Each stack of them has its own start.
    let mut tried = 0usize;
    let mut stacks = BTreeMap::<&str, Vec<(usize, Affine, Affine)>>::new();
    for (stem, (start, layer)) in stems.clone().filter_map(|stem| Some((stem, block_of(stem)?))) {
        let mut firsts = MLPS.iter().filter_map(|(last, firsts)| Some((stem.strip_suffix(last)?, firsts)));
        let first = firsts.find_map(|(module, firsts)| {
            firsts.split(' ').map(|first| format!("{module}{first}")).find(|first| main(first).is_some())
        });
        let (Some(first), Some(stored)) = (first, main(stem)) else { continue };
        let stack = stacks.entry(start).or_default();
        let experts = (stored.shape.len() == 3).then(|| stored.shape[0]);
        tried = tried.saturating_add(experts.unwrap_or(1));
        ensure!(tried <= MAX_EXPERTS, TooLarge, "the weights hold over {MAX_EXPERTS} MLPs");
        for expert in experts.map_or(vec![None], |count| (0..count).map(Some).collect()) {
            let [reads, writes] = [&first, stem].map(|stem| read(stem, expert, &stem[start.len()..], false));
            let (Some(mut reads), Some(mut writes)) = (reads?, writes?) else { continue };
            if reads.weight.columns() != width {
                (reads.weight, writes.weight) = (reads.weight.transpose(), writes.weight.transpose());
            }
            let neurons = writes.weight.columns();
            if reads.weight.columns() == width
                && writes.weight.rows() == width
                && [neurons, 2 * neurons].contains(&reads.weight.rows())
            {
                stack.push((
                    layer,
                    Affine { weight: reads.weight.narrow(0..neurons), bias: None },
                    Affine { bias: None, ..writes },
                ));
            }
        }
    }
    let size =
        |mlps: &Vec<(usize, Affine, Affine)>| mlps.iter().map(|(_, reads, _)| reads.weight.rows()).sum::<usize>();
    let Some((start, mlps)) =
        stacks.into_iter().filter(|(_, mlps)| !mlps.is_empty()).max_by_key(|(_, mlps)| size(mlps))
    else {
        return Ok(None);
    };

    let outside = |role| Place { layer: None, role, expert: 0 };
    let mut located = Located::from([(outside(Role::Embedding), embedding)]);
    located.extend(
        outside_blocks(HEADS, false)?
            .filter(|head| head.weight.columns() == width)
            .map(|head| (outside(Role::Head), head)),
    );
    let (mut layers, mut norm) = (0, NormKind::Rms);
    for (layer, mlps) in mlps.into_iter().into_group_map_by(|(layer, ..)| *layer) {
        ensure!(
            width <= MAX_DIMENSION && size(&mlps) <= MAX_NEURONS,
            TooLarge,
            "layer {layer} is too wide, or has over {MAX_NEURONS} neurons"
        );
        let place = |role, expert| Place { layer: Some(layer), role, expert };
        for (expert, (_, reads, writes)) in mlps.into_iter().enumerate() {
            located.extend([(place(Role::ExpertGate, expert), reads), (place(Role::ExpertDown, expert), writes)]);
        }
        let local = NORMS
            .split_whitespace()
            .map(|name| format!("{layer}.{name}"))
            .find(|local| main(&format!("{start}{local}")).is_some());
        let gain = local.map_or(Ok(None), |local| read(&format!("{start}{local}"), None, &local, false))?;
        if let Some(gain) = gain.filter(|gain| (gain.weight.rows(), gain.weight.columns()) == (width, 1)) {
            norm = if gain.bias.is_some() { NormKind::Layer } else { norm };
            located.insert(place(Role::MlpNorm, 0), gain);
        }
        layers = layers.max(layer + 1);
    }
    restore_gains(&mut located)?;
    Ok(Some(Recognised { located, layers, width, norm }))
}

/// Trained gains are nearly all positive. Where many are not, the norms multiply by 1 + g, as Gemma's do.
fn restore_gains(located: &mut Located) -> Result<()> {
    let mut norms =
        located.iter_mut().filter(|(place, _)| place.role == Role::MlpNorm).map(|(_, norm)| norm).collect_vec();
    let gains: Vec<f32> = norms.iter().map(|norm| norm.weight.vector()).flatten_ok().try_collect()?;
    if 10 * gains.iter().filter(|gain| **gain <= 0.0).count() > gains.len() {
        norms.iter_mut().for_each(|norm| norm.weight = norm.weight.plus_one());
    }
    Ok(())
}
