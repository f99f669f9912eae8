//! Among the references that match: which is nearest, how the suspect differs from it, and whether it is a merge.

use std::collections::HashMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Fingerprint, NeuronMatch,
    attention_sketch::sketch,
    evidence::Look,
    mixture::{Layer, Mixture, unmix},
    neuron_match::{ABOVE_CHANCE, DERIVED},
    patches::{self, Difference, Patches, cosine},
};
use crate::{
    analysis::statistics::mean,
    checkpoint::{Checkpoint, Outline},
    domain::{Digest, Progress, Result, simd},
};

/// How many of the nearest relatives, and how many others, are tried as the parents of a merge.
const MOST_RELATIVES: usize = 6;
const MOST_OTHERS: usize = 3;

/// A match that needed a second look leaves the embedding out of its likeness, though the two differ there.
const OTHER_EMBEDDING: f64 = 0.05;

/// Packings that rescale or nudge weights as they round them, so that their order does not last.
const CALIBRATED: [&str; 5] = ["gptq", "awq", "compressed-tensors", "fp8", "mlx"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Relation {
    /// The same files.
    Identical,
    /// The same weights in other files.
    Repackaged,
    /// The same weights, rounded.
    Quantized,
    /// The same shape, with weights changed in place.
    FineTuned,
    /// Layers or neurons were dropped, added or moved, or the residual stream was rotated.
    Restructured,
    /// A weighted sum of several references, or layers taken from several.
    Merged,
    /// Only the embedding comes from a reference. The verdict is `no_match`.
    SharedEmbeddings,
    Unrelated,
}

/// A reference by its place among those compared, with its neuron match if it is `derived`.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub index: usize,
    pub fingerprint: &'a Fingerprint,
    pub found: Option<&'a NeuronMatch>,
}

/// A reference's share of one suspect layer, and which of its layers that is.
pub type Origin = (usize, usize, f64);

pub struct Lineage {
    /// The relatives with their distances, nearest first.
    pub ranking: Vec<(usize, f64)>,
    pub relation: Relation,
    /// Largest share first.
    pub parents: Vec<(usize, f64)>,
    pub layers: Vec<Vec<Origin>>,
}

type Sketches = Vec<Option<Vec<f32>>>;

pub struct Tracer<'a> {
    suspect: &'a Checkpoint,
    digest: Digest,
    outline: Outline,
    patches: Vec<Patches>,
    /// The suspect's attention sketches, by the words that they were made with.
    sketches: HashMap<&'a [String], Sketches>,
    progress: &'a Progress,
}

impl Member<'_> {
    /// The layer that a suspect layer came from. A weak parent of a merge may go unmapped, and is then read in step.
    fn source(&self, layer: usize, layers: usize) -> Option<usize> {
        let mapped = self.found.and_then(|found| found.layer_map[layer]);
        mapped.or((self.fingerprint.outline().layers == layers).then_some(layer))
    }

    fn mapped(&self) -> impl Iterator<Item = (usize, usize)> {
        self.found
            .into_iter()
            .flat_map(|found| found.layer_map.iter().enumerate())
            .filter_map(|(layer, source)| Some((layer, (*source)?)))
    }

    /// A sketch is made with embedding rows, so it means nothing where the match needed another look.
    fn has_sketches(&self) -> bool {
        self.found.is_some_and(|found| matches!(found.look, Look::Embedding | Look::Pieces))
    }
}

impl<'a> Tracer<'a> {
    /// `None` if no member is `derived`.
    pub fn trace(
        suspect: &'a Checkpoint,
        digest: Digest,
        members: &[Member<'a>],
        progress: &'a Progress,
    ) -> Result<Option<Lineage>> {
        let (mut relatives, others): (Vec<Member<'a>>, Vec<_>) =
            members.iter().partition(|member| member.found.is_some());
        if relatives.is_empty() {
            return Ok(None);
        }
        let (outline, patches) = (suspect.outline(), patches::read(suspect)?);
        let mut tracer = Self { suspect, digest, outline, patches, sketches: HashMap::new(), progress };
        for words in
            relatives.iter().filter(|_| relatives.len() > 1).map(|member| member.fingerprint.sketch_words()).unique()
        {
            tracer.sketches.insert(words, sketch(suspect, words, progress)?);
        }
        let mut distances: HashMap<usize, f64> = HashMap::new();
        let by_attention =
            relatives.iter().map(|member| tracer.attention_distance(member)).collect::<Result<Vec<_>>>()?;
        // A relative with no sketch must not gain by it.
        let stand_in = by_attention.iter().flatten().copied().reduce(f64::min).unwrap_or(0.0);
        for (member, by_attention) in relatives.iter().zip(by_attention) {
            distances.insert(member.index, tracer.distance(member, by_attention.unwrap_or(stand_in))?);
        }
        relatives.sort_by(|a, b| distances[&a.index].total_cmp(&distances[&b.index]));
        let (nearest, ranking) =
            (relatives[0], relatives.iter().map(|member| (member.index, distances[&member.index])).collect());

        let relation = tracer.relation(&nearest)?;
        let is_exact = matches!(relation, Relation::Identical | Relation::Repackaged);
        let merge = if is_exact { None } else { tracer.merge(&relatives, &others)? };
        Ok(Some(match merge.or_else(|| tracer.stitch(&relatives).filter(|_| !is_exact)) {
            Some((parents, layers)) => Lineage { ranking, relation: Relation::Merged, parents, layers },
            None => {
                let origin =
                    |source: &Option<usize>| source.iter().map(|&source| (nearest.index, source, 1.0)).collect();
                let layers = nearest.found.iter().flat_map(|found| &found.layer_map).map(origin).collect();
                Lineage { ranking, relation, parents: vec![(nearest.index, 1.0)], layers }
            }
        }))
    }

    fn own_sketch(&self, member: &Member<'_>, layer: usize) -> Option<&Vec<f32>> {
        self.sketches.get(member.fingerprint.sketch_words()).filter(|_| member.has_sketches())?[layer].as_ref()
    }

    fn attention_distance(&self, member: &Member<'_>) -> Result<Option<f64>> {
        let mut distances = Vec::new();
        for (layer, source) in member.mapped() {
            let Some(ours) = self.own_sketch(member, layer) else { continue };
            distances.extend(member.fingerprint.sketch(source)?.map(|theirs| 1.0 - cosine(ours, &theirs)));
        }
        Ok(mean(distances))
    }

    /// 0 for the same files and 1 where nothing is explained. What is explained is judged by what
    /// no disguise changes. The weights' own values and the shape only break ties.
    fn distance(&self, member: &Member<'_>, by_attention: f64) -> Result<f64> {
        let (theirs, layers) = (member.fingerprint.outline(), self.outline.layers);
        let mut by_values = Vec::new();
        for (layer, source) in member.mapped().chain([(layers, theirs.layers)]) {
            let patches = member.fingerprint.patches(source)?;
            let pairs = patches::paired(&self.patches[layer], &patches).unwrap_or_default();
            by_values.push(
                mean(pairs.iter().map(|(ours, theirs)| (1.0 - cosine(ours.values(), theirs.values())).min(0.5)))
                    .unwrap_or(0.5),
            );
        }
        let by_neurons = 1.0 - member.found.and_then(|found| found.likeness).unwrap_or(0.0)
            + if member.has_sketches() { 0.0 } else { OTHER_EMBEDDING };
        let reshaped =
            (theirs.layers, theirs.neurons, theirs.width) != (layers, self.outline.neurons, self.outline.width);
        let gap = ((by_neurons + by_attention) / 2.0 + 1e-4 * mean(by_values).unwrap_or(0.0) + 1e-7)
            * if reshaped { 1.05 } else { 1.0 };
        // A narrower reference can have supplied only so many of the suspect's neurons.
        let explained = member.mapped().count() as f64 / layers as f64
            * (theirs.neurons as f64 / self.outline.neurons as f64).min(1.0);
        Ok(if member.fingerprint.model() == self.digest { 0.0 } else { 1.0 - explained * (1.0 - gap.min(1.0)) })
    }

    fn relation(&self, parent: &Member<'_>) -> Result<Relation> {
        let (reference, layers) = (parent.fingerprint, self.outline.layers);
        if reference.model() == self.digest {
            return Ok(Relation::Identical);
        }
        let same_shape = (reference.outline().layers, reference.outline().neurons, reference.outline().width)
            == (layers, self.outline.neurons, self.outline.width);
        if !same_shape {
            return Ok(Relation::Restructured);
        }
        if !reference.has_rows() {
            // A fingerprint of version 1 has no patches, so only the layer map and the packing are left to go by.
            let in_step = parent.mapped().filter(|(layer, source)| layer == source).count() == layers;
            return Ok(match (in_step, self.outline.precision.is_quantized()) {
                (false, _) => Relation::Restructured,
                (true, true) => Relation::Quantized,
                (true, false) => Relation::FineTuned,
            });
        }
        let theirs = (0..=layers).map(|layer| reference.patches(layer)).collect::<Result<Vec<_>>>()?;
        if !self.patches.iter().zip(&theirs).take(layers).all(|(ours, theirs)| patches::in_place(ours, theirs)) {
            return Ok(Relation::Restructured);
        }
        let pairs = self
            .patches
            .iter()
            .zip(&theirs)
            .map(|(ours, theirs)| patches::paired(ours, theirs).unwrap_or_default())
            .collect_vec();
        let difference = patches::difference(&pairs.concat());
        // A cast between float types moves a value by less than its last bit in bf16.
        let is_cast =
            || pairs.iter().flatten().all(|(ours, theirs)| cosine(ours.values(), theirs.values()) > 1.0 - 1e-5);
        let (ours, theirs) = (&self.outline, reference.outline());
        // Values that were rounded to f16 first do not all round to the same bf16, so their checksums differ.
        let only_cast = difference == Difference::Rounding
            && ours.precision != theirs.precision
            && !ours.precision.is_quantized()
            && !theirs.precision.is_quantized();
        if is_cast() && (only_cast || reference.holds_the_weights_of(self.suspect, self.progress)?) {
            return Ok(Relation::Repackaged);
        }
        let is_calibrated =
            |outline: &Outline| outline.precision.is_quantized() && CALIBRATED.contains(&outline.format.as_str());
        let repacked = (is_calibrated(ours) || is_calibrated(theirs))
            && (&ours.format, ours.precision) != (&theirs.format, theirs.precision)
            && ![ours, theirs].iter().any(|outline| outline.format.ends_with("+lora"));
        Ok(match difference {
            Difference::Pruning => Relation::Restructured,
            Difference::Rounding => Relation::Quantized,
            // Such packers leave the embedding alone, or only round it, and training does not.
            Difference::Other if repacked && patches::difference(&pairs[layers]) != Difference::Other => {
                Relation::Quantized
            }
            Difference::None | Difference::Other => Relation::FineTuned,
        })
    }

    /// A member's patches of the layer that a suspect layer came from, in the order of the suspect's.
    fn values_of(&self, member: &Member<'_>, layer: usize) -> Result<Option<Vec<f32>>> {
        let Some(source) = member.source(layer, self.outline.layers) else { return Ok(None) };
        let theirs = member.fingerprint.patches(source)?;
        let pairs =
            patches::paired(&self.patches[layer], &theirs).filter(|pairs| pairs.len() == self.patches[layer].len());
        Ok(pairs.map(|pairs| pairs.iter().flat_map(|(_, theirs)| theirs.values()).copied().collect()))
    }

    fn own_values(&self, layer: usize) -> Vec<f32> {
        self.patches[layer].values().flat_map(|patch| patch.values.values()).copied().collect()
    }

    /// By the weights' own values where they are still in place, and else by the attention sketches.
    fn merge(&self, relatives: &[Member<'_>], others: &[Member<'_>]) -> Result<Option<Parts>> {
        let (nearest, layers) = (&relatives[0], self.outline.layers);
        let mut in_place = 0;
        for (layer, source) in nearest.mapped().filter(|_| nearest.fingerprint.has_rows()) {
            in_place += usize::from(patches::in_place(&self.patches[layer], &nearest.fingerprint.patches(source)?));
        }
        let (raw, mut pool) =
            (2 * in_place > nearest.mapped().count(), relatives.iter().take(MOST_RELATIVES).copied().collect_vec());
        if raw {
            // A small share of a stranger is too faint for the neuron match, and a far relative may have a
            // large one. Either shows in what the nearest leaves unexplained of a layer's values.
            let (middle, mut traces) = (layers / 2, Vec::new());
            let near = self.values_of(nearest, middle)?.unwrap_or_default();
            let beside_near = |mut values: Vec<f32>| {
                let overlap = simd::dot(&values, &near) / simd::dot(&near, &near).max(f32::MIN_POSITIVE);
                simd::add_scaled(&mut values, -overlap, &near);
                values
            };
            let left = beside_near(self.own_values(middle));
            for other in relatives
                .iter()
                .skip(MOST_RELATIVES)
                .chain(others)
                .filter(|other| other.fingerprint.outline().width == self.outline.width)
            {
                let trace = self.values_of(other, middle)?.map(|theirs| cosine(&left, &beside_near(theirs)));
                traces.extend(trace.filter(|trace| *trace >= 0.03).map(|trace| (trace, *other)));
            }
            pool.extend(
                traces.into_iter().k_largest_by(MOST_OTHERS, |a, b| a.0.total_cmp(&b.0)).map(|(_, other)| other),
            );
        }
        if pool.len() < 2 {
            return Ok(None);
        }
        let layer = |layer: usize| {
            let sketch = |member: &Member<'_>| match member.source(layer, layers) {
                Some(source) if member.fingerprint.sketch_words() == nearest.fingerprint.sketch_words() => {
                    member.fingerprint.sketch(source)
                }
                _ => Ok(None),
            };
            let target =
                if raw { self.own_values(layer) } else { self.own_sketch(nearest, layer).cloned().unwrap_or_default() };
            let sources = pool.iter().map(|member| if raw { self.values_of(member, layer) } else { sketch(member) });
            Ok(Layer { target, sources: sources.collect::<Result<_>>()? })
        };
        let found = unmix(&(0..layers).map(layer).collect::<Result<Vec<_>>>()?, raw)?;
        Ok(found.map(|Mixture { shares, layers: by_layer }| {
            let origins = by_layer.into_iter().enumerate().map(|(layer, shares)| {
                let origin = |(member, share): (usize, f64)| {
                    Some((pool[member].index, pool[member].source(layer, layers)?, share))
                };
                shares.into_iter().filter(|(_, share)| share.abs() >= 0.005).filter_map(origin).collect()
            });
            (shares.into_iter().map(|(member, share)| (pool[member].index, share)).collect(), origins.collect())
        }))
    }

    /// Layers that the nearest relative lacks and another has, however much was trained afterwards.
    fn stitch(&self, relatives: &[Member<'_>]) -> Option<Parts> {
        let owner = |layer: usize| {
            let has = |member: &Member<'_>, least| {
                let found = member.found.filter(|found| found.layer_counts[layer] >= least)?;
                Some((member.index, found.layer_map[layer]?, 1.0))
            };
            let is_faint = relatives[0].found.is_some_and(|found| found.layer_counts[layer] < ABOVE_CHANCE);
            has(&relatives[0], 0)
                .or_else(|| relatives.iter().filter(|_| is_faint).find_map(|member| has(member, DERIVED)))
        };
        let owners = (0..self.outline.layers).map(owner).collect_vec();
        let (counts, total) =
            (owners.iter().flatten().counts_by(|(index, ..)| *index), owners.iter().flatten().count());
        let shares = counts.into_iter().sorted_by_key(|&(index, count)| (std::cmp::Reverse(count), index));
        let shares = shares.map(|(index, count)| (index, count as f64 / total as f64)).collect_vec();
        (shares.len() > 1).then(|| (shares, owners.into_iter().map(Vec::from_iter).collect()))
    }
}

/// A merge's parents, and the origins of each layer.
type Parts = (Vec<(usize, f64)>, Vec<Vec<Origin>>);
