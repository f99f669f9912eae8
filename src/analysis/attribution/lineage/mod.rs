//! Among the references that match: which is nearest, how the suspect differs from it, and whether it is a merge.

mod distance;
mod merge;
mod mixture;
mod relation;

use std::collections::HashMap;

use itertools::Itertools;

pub use self::relation::Relation;
use super::{
    Fingerprint, NeuronMatch,
    attention_sketch::sketch,
    evidence::Look,
    patches::{self, Patches},
};
use crate::{
    checkpoint::{Checkpoint, Outline},
    domain::{Digest, Progress, Result},
};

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
        let ranking = tracer.rank(&mut relatives)?;
        let nearest = relatives[0];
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

    fn has_shape_of(&self, reference: &Fingerprint) -> bool {
        let shape = |outline: &Outline| (outline.layers, outline.neurons, outline.width);
        shape(&self.outline) == shape(reference.outline())
    }

    fn own_sketch(&self, member: &Member<'_>, layer: usize) -> Option<&Vec<f32>> {
        self.sketches.get(member.fingerprint.sketch_words()).filter(|_| member.has_sketches())?[layer].as_ref()
    }
}
