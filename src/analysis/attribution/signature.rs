//! The invariant signature: how alike two models place held-out prompts in the reference's zones.
//!
//! Unrelated models reach a cosine of 0.8, so it ranks candidates and never carries a verdict.

use bytes::Bytes;
use faer::Mat;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Fingerprint;
use crate::{
    analysis::{
        algebra::{centred, polar},
        bundle::{Bundle, BundleWriter},
        invariant::{GroupZones, ZoneSettings, pca_basis},
        statistics::{mean, ratio},
    },
    checkpoint::{Checkpoint, Outline, Role},
    datasets::{Group, ProbeSet},
    domain::{Progress, Result, Rows, ensure},
    engine::{Site, States},
};

pub const SIGNATURE_VERSION: u32 = 1;

/// The two kinds of subspace, as named in the stored file.
const KINDS: [&str; 2] = ["invariant", "pca"];

/// Fewer shared words than this cannot align two spaces.
const FEWEST_WORDS: usize = 32;

#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
    /// For each group.
    zones: Vec<Vec<usize>>,
}

/// A reference's zone subspaces for one probe set, and where its validation prompts lie in them.
pub struct ReferenceZones(Bundle<Description>);

/// For each group and each of its validation prompts: the cosine in the invariant subspace and in PCA's.
pub struct Cosines(Vec<Vec<[f64; 2]>>);

impl ReferenceZones {
    pub fn compute(set: &ProbeSet, states: &States, progress: &Progress) -> Result<Vec<u8>> {
        let (settings, mut file, mut zones) = (ZoneSettings::default(), BundleWriter::default(), Vec::new());
        for (index, group) in set.groups.iter().enumerate() {
            let found = GroupZones::find(group, states, settings, settings.k, false, progress)?;
            for (layer, subspace) in found.zone_subspaces() {
                let site = Site::Block(layer);
                let held_out = states.matrix(group.validation.prompts(), site);
                let pca = pca_basis(group, states, site, subspace.directions.ncols())?;
                for (kind, basis) in KINDS.iter().zip([&subspace.directions, &pca]) {
                    file.matrix(format!("{index}/{layer}/{kind}/basis"), &Rows::from_f64(basis.transpose()));
                    file.matrix(
                        format!("{index}/{layer}/{kind}/prompts"),
                        &Rows::from_f64((&held_out * basis).as_ref()),
                    );
                }
            }
            zones.push(found.zone());
        }
        file.finish(&Description { version: SIGNATURE_VERSION, zones })
    }

    /// The file may have been imported, so it is checked against the reference and the set.
    pub fn read(bytes: Bytes, reference: &Outline, set: &ProbeSet) -> Result<Self> {
        let file = Bundle::<Description>::read(bytes)?;
        let fits = |(index, (zone, group)): (usize, (&Vec<usize>, &Group))| {
            zone.len() <= reference.layers
                && zone.iter().cartesian_product(KINDS).all(|(layer, kind)| {
                    let [basis, prompts] =
                        ["basis", "prompts"].map(|part| file.shape(&format!("{index}/{layer}/{kind}/{part}")));
                    let Some(&[rank, width]) = basis else { return false };
                    *layer < reference.layers
                        && width == reference.width
                        && (1..=width.min(256)).contains(&rank)
                        && prompts == Some(&[group.validation.prompts().count(), rank])
                })
        };
        let zones = &file.description.zones;
        ensure!(
            zones.len() == set.groups.len() && zones.iter().zip(&set.groups).enumerate().all(fits),
            BadUpload,
            "the zones do not fit the fingerprint"
        );
        Ok(Self(file))
    }

    /// Compares the suspect's states, turned by `alignment`, with the reference's.
    pub fn cosines(&self, set: &ProbeSet, suspect: &States, alignment: &Alignment) -> Result<Cosines> {
        let groups = set.groups.iter().enumerate().map(|(index, group)| {
            let [invariant, pca] = KINDS.map(|kind| self.group_cosines(index, group, kind, suspect, alignment));
            Ok(invariant?.into_iter().zip(pca?).map(<[f64; 2]>::from).collect())
        });
        groups.collect::<Result<_>>().map(Cosines)
    }

    /// The cosine of `Uᵀz` concatenated over the zone, for each validation prompt.
    fn group_cosines(
        &self,
        index: usize,
        group: &Group,
        kind: &str,
        suspect: &States,
        alignment: &Alignment,
    ) -> Result<Vec<f64>> {
        let mut sums = vec![[0.0; 3]; group.validation.prompts().count()];
        for &layer in &self.0.description.zones[index] {
            let basis = self.0.matrix(&format!("{index}/{layer}/{kind}/basis"))?.to_f64();
            let theirs = self.0.matrix(&format!("{index}/{layer}/{kind}/prompts"))?.to_f64();
            let states = suspect.matrix(group.validation.prompts(), Site::Block(alignment.layers[layer]));
            let ours = states * (&alignment.rotation * basis.transpose());
            for ((sums, ours), theirs) in sums.iter_mut().zip(ours.row_iter()).zip(theirs.row_iter()) {
                *sums = [
                    sums[0] + ours * theirs.transpose(),
                    sums[1] + ours.squared_norm_l2(),
                    sums[2] + theirs.squared_norm_l2(),
                ];
            }
        }
        Ok(sums.iter().map(|[both, ours, theirs]| ratio(*both, (ours * theirs).sqrt()).unwrap_or(0.0)).collect())
    }
}

/// How a suspect's states are read in a reference's terms.
pub struct Alignment {
    /// The Procrustes fit of the centred embedding rows of shared words.
    rotation: Mat<f64>,
    /// For each reference layer, the suspect layer that stands for it.
    layers: Vec<usize>,
}

impl Alignment {
    pub fn fit(suspect: &Checkpoint, reference: &Fingerprint, layer_map: &[Option<usize>]) -> Result<Self> {
        let (vocabulary, words) = (suspect.vocabulary()?, reference.common_words());
        let (theirs, ours): (Vec<_>, Vec<_>) =
            words.iter().enumerate().filter_map(|(row, word)| Some((row, vocabulary.id(word)?))).unzip();
        ensure!(
            ours.len() >= FEWEST_WORDS,
            BadCheckpoint,
            "the tokenizers share only {} words, too few to align the models",
            ours.len()
        );
        let ours = centred(suspect.get(Role::Embedding, None)?.weight.select(&ours)?.to_f64().as_ref());
        let rotation =
            polar((ours.transpose() * centred(reference.embedding_rows(&theirs)?.to_f64().as_ref())).as_ref())?;
        Ok(Self { rotation, layers: pair_layers(layer_map, reference.outline().layers) })
    }
}

/// By the layer map, taking the last of repeated layers, or else by relative depth.
fn pair_layers(layer_map: &[Option<usize>], reference_layers: usize) -> Vec<usize> {
    let by_depth =
        |layer: usize| (((layer + 1) * layer_map.len()) as f64 / reference_layers as f64).round().max(1.0) as usize - 1;
    (0..reference_layers)
        .map(|layer| layer_map.iter().rposition(|&source| source == Some(layer)).unwrap_or_else(|| by_depth(layer)))
        .collect()
}

/// Each validation prompt votes for the reference with which its cosine is highest.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Votes {
    /// The mean cosine.
    pub similarity: f64,
    pub vote_share: f64,
    /// The same two with PCA subspaces of equal rank.
    pub pca_similarity: f64,
    pub pca_vote_share: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Signature {
    #[serde(flatten)]
    pub votes: Votes,
    pub groups: Vec<GroupVotes>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GroupVotes {
    pub name: String,
    #[serde(flatten)]
    pub votes: Votes,
}

/// One signature for each reference. References that tie share the vote.
pub fn vote(set: &ProbeSet, references: &[Cosines]) -> Vec<Signature> {
    let tally = |own: &Cosines, prompts: &[(usize, usize)]| {
        let cosine = |of: &Cosines, (group, prompt): (usize, usize), kind: usize| of.0[group][prompt][kind];
        let share = |prompt, kind| {
            let best = references.iter().map(|other| cosine(other, prompt, kind)).max_set_by(f64::total_cmp);
            if cosine(own, prompt, kind) == best[0] { 1.0 / best.len() as f64 } else { 0.0 }
        };
        let similarity = |kind| mean(prompts.iter().map(|&prompt| cosine(own, prompt, kind))).unwrap_or(0.0);
        let votes = |kind| mean(prompts.iter().map(|&prompt| share(prompt, kind))).unwrap_or(0.0);
        Votes {
            similarity: similarity(0),
            vote_share: votes(0),
            pca_similarity: similarity(1),
            pca_vote_share: votes(1),
        }
    };
    let prompts = set
        .groups
        .iter()
        .enumerate()
        .map(|(index, group)| (0..group.validation.prompts().count()).map(|prompt| (index, prompt)).collect_vec());
    let prompts = prompts.collect_vec();
    let signature = |own: &Cosines| Signature {
        votes: tally(own, &prompts.concat()),
        groups: set
            .groups
            .iter()
            .zip(&prompts)
            .map(|(group, prompts)| GroupVotes { name: group.name.clone(), votes: tally(own, prompts) })
            .collect(),
    };
    references.iter().map(signature).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_pair_by_the_map_and_else_by_depth() {
        assert_eq!(pair_layers(&[Some(0), Some(1), Some(1), Some(2)], 3), [0, 2, 3]);
        assert_eq!(pair_layers(&[None, None], 6), [0, 0, 0, 0, 1, 1]);
    }
}
