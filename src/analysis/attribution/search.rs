//! Runs the neuron match over every layer of a suspect and of all references.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Fingerprint, NeuronMatch,
    neuron_match::{ABOVE_CHANCE, PairCount, SAMPLED_NEURONS, screen},
    responses::{Responses, WordRows},
    verdict::Evidence,
};
use crate::{
    checkpoint::{Checkpoint, Vocabulary},
    domain::{Depth, Progress, Result},
};

/// How many words a match uses.
const WORDS: usize = 256;

/// Below this many, correlations are too coarse to mean anything.
const FEWEST_WORDS: usize = 32;

/// A quick job shares this many neurons among all reference layers, with at most 8 and at least 1 to a layer.
const SCREEN_NEURONS: usize = 1024;

/// A search of fewer multiplications than this is not worth screening.
const CHEAP_SEARCH: usize = 4_000_000_000;

/// References searched in one reading of the suspect at `full`, which holds all their samples.
const FULL_COHORT: usize = 32;

/// How the layer pairs were searched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Search {
    /// Each layer pair was first tried with this many of its 64 neurons, and counted in full if any
    /// agreed. Null if every pair was counted in full.
    pub screened_with: Option<usize>,
}

/// References that share enough words with the suspect and each other to use one set of its responses.
struct Cohort<'a> {
    members: Vec<usize>,
    words: Vec<&'a String>,
}

fn cohorts<'a>(vocabulary: &Vocabulary, references: &[&'a Fingerprint], limit: usize) -> Vec<Cohort<'a>> {
    let mut cohorts: Vec<Cohort<'a>> = Vec::new();
    'next: for (index, reference) in references.iter().enumerate() {
        let own = reference.words().iter().filter(|word| vocabulary.id(word).is_some()).collect_vec();
        for cohort in cohorts.iter_mut().filter(|cohort| cohort.members.len() < limit) {
            let shared = cohort.words.iter().copied().filter(|word| reference.column(word).is_some()).collect_vec();
            if shared.len() >= WORDS.min(own.len().max(cohort.words.len())) {
                cohort.words = shared;
                cohort.members.push(index);
                continue 'next;
            }
        }
        cohorts.push(Cohort { members: vec![index], words: own });
    }
    cohorts.iter_mut().for_each(|cohort| cohort.words.truncate(WORDS));
    cohorts
}

/// The evidence on each reference, in order.
pub fn compare(
    suspect: &Checkpoint,
    references: &[&Fingerprint],
    depth: Depth,
    progress: &Progress,
) -> Result<(Vec<Evidence>, Search)> {
    let layers: usize = references.iter().map(|reference| reference.outline().layers).sum();
    let products = 2 * layers * SAMPLED_NEURONS * WORDS * suspect.spec.layers * suspect.neurons();
    let screened = depth == Depth::Quick && products > CHEAP_SEARCH;
    let search = Search { screened_with: screened.then(|| (SCREEN_NEURONS / layers).clamp(1, 8)) };
    let cohorts = cohorts(suspect.vocabulary()?, references, if screened { usize::MAX } else { FULL_COHORT });
    let mut found = Vec::new();
    for (index, cohort) in cohorts.iter().enumerate() {
        let members = cohort.members.iter().map(|&member| references[member]).collect_vec();
        let evidence = search_cohort(suspect, &members, &cohort.words, search, &progress.part(index, cohorts.len()))?;
        found.extend(cohort.members.iter().zip(evidence));
    }
    Ok((found.into_iter().sorted_by_key(|(member, _)| **member).map(|(_, evidence)| evidence).collect(), search))
}

/// One layer of one reference.
struct Source<'a> {
    reference: &'a Fingerprint,
    columns: &'a [usize],
    layer: usize,
}

impl Source<'_> {
    fn responses(&self, count: usize) -> Result<Responses> {
        self.reference.responses(self.layer, count, self.columns)
    }
}

enum Prepared {
    Whole(Vec<Responses>),
    /// A few neurons of every source in one matrix, and the source of each row.
    Screen(Responses, Vec<usize>),
}

impl Prepared {
    fn new(sources: &[Source<'_>], words: usize, search: Search) -> Result<Self> {
        let count = search.screened_with.unwrap_or(SAMPLED_NEURONS);
        let samples = sources.par_iter().map(|source| source.responses(count)).collect::<Result<Vec<_>>>()?;
        if search.screened_with.is_none() {
            return Ok(Self::Whole(samples));
        }
        let (mut stacked, mut owners) = (Responses::empty(words), Vec::new());
        for (source, sample) in samples.iter().enumerate() {
            (0..sample.count()).for_each(|row| stacked.push(sample, row));
            owners.resize(stacked.count(), source);
        }
        Ok(Self::Screen(stacked, owners))
    }

    /// One suspect layer against every source.
    fn count(&self, sources: &[Source<'_>], layer: &Responses, progress: &Progress) -> Result<Vec<Option<PairCount>>> {
        match self {
            Self::Whole(samples) => {
                samples.iter().map(|sample| progress.check().map(|()| Some(PairCount::of(sample, layer)))).collect()
            }
            Self::Screen(stacked, owners) => {
                let mut counts = vec![None; sources.len()];
                for source in screen(stacked, layer).into_iter().map(|row| owners[row]).dedup() {
                    progress.check()?;
                    counts[source] = Some(PairCount::of(&sources[source].responses(SAMPLED_NEURONS)?, layer));
                }
                Ok(counts)
            }
        }
    }
}

/// One suspect layer's counts against every source, and its distinct usable neurons.
type LayerCounts = (Vec<Option<PairCount>>, usize);

fn search_cohort(
    suspect: &Checkpoint,
    references: &[&Fingerprint],
    words: &[&String],
    search: Search,
    progress: &Progress,
) -> Result<Vec<Evidence>> {
    let columns = references
        .iter()
        .map(|reference| words.iter().filter_map(|word| reference.column(word)).collect_vec())
        .collect_vec();
    let (mut sources, mut ranges) = (Vec::new(), Vec::new());
    for (reference, columns) in references.iter().zip(&columns) {
        ranges.push(sources.len()..sources.len() + reference.outline().layers);
        sources.extend((0..reference.outline().layers).map(|layer| Source { reference, columns, layer }));
    }
    let mut layers = vec![(vec![None; sources.len()], 0); suspect.spec.layers];
    if words.len() >= FEWEST_WORDS {
        let vocabulary = suspect.vocabulary()?;
        let rows = WordRows::read(suspect, &words.iter().filter_map(|word| vocabulary.id(word)).collect_vec())?;
        let (prepared, done) = (Prepared::new(&sources, words.len(), search)?, AtomicUsize::new(0));
        layers.par_iter_mut().enumerate().with_max_len(1).try_for_each(|(layer, found)| {
            let (responses, mut distinct) = (rows.mlp(suspect, layer)?.all()?, Responses::empty(words.len()));
            distinct.add_distinct(&responses, SAMPLED_NEURONS);
            *found = (prepared.count(&sources, &responses, progress)?, distinct.count());
            progress.step(done.fetch_add(1, Relaxed) + 1, suspect.spec.layers)
        })?;
        complete_layer_maps(&mut layers, &sources, &ranges, |layer| rows.mlp(suspect, layer)?.all(), progress)?;
    }
    let neurons_a_layer = suspect.neurons();
    let evidence = references.iter().zip(ranges).map(|(reference, own)| {
        let pairs = layers.iter().map(|(counts, _)| counts[own.clone()].to_vec()).collect_vec();
        let neurons = (0..own.len()).map(|layer| reference.neurons(layer)).try_collect()?;
        Ok(Evidence {
            neuron_match: NeuronMatch::new(&pairs, words.iter().map(|&word| word.clone()).collect(), neurons),
            suspect_neurons: layers.iter().map(|(_, distinct)| *distinct).collect(),
            reach: (reference.outline().neurons as f64 / neurons_a_layer as f64).min(1.0),
        })
    });
    evidence.collect()
}

/// The screen can miss a layer that has lost neurons. So once a reference matches anywhere, each
/// suspect layer that it has not matched is counted against it in full.
fn complete_layer_maps(
    layers: &mut [LayerCounts],
    sources: &[Source<'_>],
    references: &[Range<usize>],
    responses: impl Fn(usize) -> Result<Responses> + Sync,
    progress: &Progress,
) -> Result<()> {
    let matches = |counts: &[Option<PairCount>], own: &Range<usize>| {
        counts[own.clone()].iter().flatten().any(|pair| pair.count >= ABOVE_CHANCE)
    };
    let matching = references.iter().filter(|own| layers.iter().any(|(counts, _)| matches(counts, own))).collect_vec();
    layers.par_iter_mut().enumerate().try_for_each(|(layer, (counts, _))| {
        let missing = matching
            .iter()
            .filter(|own| !matches(counts, own))
            .flat_map(|&own| own.clone())
            .filter(|&source| counts[source].is_none())
            .collect_vec();
        if !missing.is_empty() {
            let responses = responses(layer)?;
            for source in missing {
                progress.check()?;
                counts[source] = Some(PairCount::of(&sources[source].responses(SAMPLED_NEURONS)?, &responses));
            }
        }
        Ok(())
    })
}
