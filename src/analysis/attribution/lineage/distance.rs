//! How far a suspect is from each of its relatives.

use itertools::Itertools;

use super::{Member, Tracer};
use crate::{
    analysis::{
        attribution::patches::{self, cosine},
        statistics::mean,
    },
    domain::Result,
};

/// A match that needed a second look leaves the embedding out of its likeness, though the two differ there.
const OTHER_EMBEDDING: f64 = 0.05;

impl Tracer<'_> {
    /// Sorts the relatives, nearest first, and gives each one's index and distance.
    pub(super) fn rank(&self, relatives: &mut Vec<Member<'_>>) -> Result<Vec<(usize, f64)>> {
        let by_attention: Vec<_> = relatives.iter().map(|member| self.attention_distance(member)).try_collect()?;
        // A relative with no sketch must not gain by it.
        let stand_in = by_attention.iter().flatten().copied().reduce(f64::min).unwrap_or(0.0);
        let measured = relatives
            .iter()
            .zip(by_attention)
            .map(|(member, own)| Ok((*member, self.distance(member, own.unwrap_or(stand_in))?)));
        let mut measured = measured.collect::<Result<Vec<_>>>()?;
        measured.sort_by(|a, b| a.1.total_cmp(&b.1));
        *relatives = measured.iter().map(|(member, _)| *member).collect();
        Ok(measured.into_iter().map(|(member, distance)| (member.index, distance)).collect())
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
        let reshaped = !self.has_shape_of(member.fingerprint);
        let gap = ((by_neurons + by_attention) / 2.0 + 1e-4 * mean(by_values).unwrap_or(0.0) + 1e-7)
            * if reshaped { 1.05 } else { 1.0 };
        // A narrower reference can have supplied only so many of the suspect's neurons.
        let explained = member.mapped().count() as f64 / layers as f64
            * (theirs.neurons as f64 / self.outline.neurons as f64).min(1.0);
        Ok(if member.fingerprint.model() == self.digest { 0.0 } else { 1.0 - explained * (1.0 - gap.min(1.0)) })
    }
}
