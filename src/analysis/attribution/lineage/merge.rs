//! Which references a merge or a stitched model was made from.

use itertools::Itertools;

use super::{
    Member, Origin, Tracer,
    mixture::{Layer, Mixture, unmix},
};
use crate::{
    analysis::attribution::{
        neuron_match::{ABOVE_CHANCE, DERIVED},
        patches::{self, cosine},
    },
    domain::{Result, simd},
};

/// How many of the nearest relatives, and how many others, are tried as the parents of a merge.
const MOST_RELATIVES: usize = 6;
const MOST_OTHERS: usize = 3;

/// A merge's parents, and the origins of each layer.
type Parts = (Vec<(usize, f64)>, Vec<Vec<Origin>>);

impl Tracer<'_> {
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

    /// A small share of a stranger is too faint for the neuron match, and a far relative may have a
    /// large one. Either shows in what the nearest leaves unexplained of a layer's values.
    fn leaving_traces<'m>(
        &self,
        nearest: &Member<'_>,
        others: impl Iterator<Item = &'m Member<'m>>,
    ) -> Result<Vec<Member<'m>>> {
        let (middle, mut traces) = (self.outline.layers / 2, Vec::new());
        let near = self.values_of(nearest, middle)?.unwrap_or_default();
        let beside_near = |mut values: Vec<f32>| {
            let overlap = simd::dot(&values, &near) / simd::dot(&near, &near).max(f32::MIN_POSITIVE);
            simd::add_scaled(&mut values, -overlap, &near);
            values
        };
        let left = beside_near(self.own_values(middle));
        for other in others.filter(|other| other.fingerprint.outline().width == self.outline.width) {
            let trace = self.values_of(other, middle)?.map(|theirs| cosine(&left, &beside_near(theirs)));
            traces.extend(trace.filter(|trace| *trace >= 0.03).map(|trace| (trace, *other)));
        }
        Ok(traces.into_iter().k_largest_by(MOST_OTHERS, |a, b| a.0.total_cmp(&b.0)).map(|(_, other)| other).collect())
    }

    /// By the weights' own values where they are still in place, and else by the attention sketches.
    pub(super) fn merge(&self, relatives: &[Member<'_>], others: &[Member<'_>]) -> Result<Option<Parts>> {
        let (nearest, layers) = (&relatives[0], self.outline.layers);
        let mut in_place = 0;
        for (layer, source) in nearest.mapped().filter(|_| nearest.fingerprint.has_rows()) {
            in_place += usize::from(patches::in_place(&self.patches[layer], &nearest.fingerprint.patches(source)?));
        }
        let (raw, mut pool) =
            (2 * in_place > nearest.mapped().count(), relatives.iter().take(MOST_RELATIVES).copied().collect_vec());
        if raw {
            pool.extend(self.leaving_traces(nearest, relatives.iter().skip(MOST_RELATIVES).chain(others))?);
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
    pub(super) fn stitch(&self, relatives: &[Member<'_>]) -> Option<Parts> {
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
